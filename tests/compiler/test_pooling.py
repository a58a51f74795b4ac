"""Tiny models that embed or rerank, against sentence-transformers."""

import contextlib
import json

import numpy as np
import pytest

import llmc
from llmc.compiler.convert.weights import convert_weight
from llmc.compiler.gen_config.config import gen_config
from llmc.runtime.deploy.deployment import prepare
from llmc.runtime.deploy.origins import model_origin
from llmc.runtime.engine.engine import Engine
from llmc.runtime.executor.executor import Executor
from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.messages.step import Pooled
from tests import adapters, gemma4, parity, pooled, tiny
from tests.pooled import TEXTS

PROMPTS = {"prompts": {"query": "The question: ", "document": "A book: "}, "default_prompt_name": "document"}
QUERY = "Who counted the ships?"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


def built(build, checkpoint, device="cpu", **overrides):
    folder, scheme = checkpoint / "converted", "q0f32" if device == "cpu" else "q0f16"
    convert_weight(str(checkpoint), folder, scheme)
    gen_config(str(checkpoint), folder, scheme)
    return folder, build.library(folder, device, **overrides)


def opened(build, checkpoint, device="cpu", shards=1, overrides="", adapter=None):
    rank = {"max_lora_rank": 16} if adapter else {}
    folder, library = built(build, checkpoint, device, tensor_parallel_shards=shards, **rank)
    device = "cpu" if device == "cpu" else "cuda:" + ",".join("0" * shards)
    return llmc.LLM(folder, model_lib=library, device=device, overrides=overrides, lora_modules=adapter)


def assert_close(ours, theirs, device):
    errors = np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)
    assert errors.max() < (1e-5 if device == "cpu" else 5e-3)


@pytest.mark.parametrize("device", parity.DEVICES)
def test_an_encoder_with_projections_and_prompts(build, tmp_path, device):
    model = pooled.save_embedder(tmp_path, "bert", "mean", dense=True, include_prompt=False, **PROMPTS)
    with opened(build, tmp_path, device, shards=2 if device == "cpu" else 1, overrides="prefill_chunk_size=300") as llm:
        together = llm.embed(TEXTS * 3)
        assert_close(together, model.encode(TEXTS * 3), device)
        assert_close(llm.embed(TEXTS, prompt_name="query"), model.encode_query(TEXTS), device)
        assert_close(llm.embed(TEXTS, input_type="query"), model.encode_query(TEXTS), device)
        assert_close(
            llm.embed(TEXTS, dimensions=8), model.encode(TEXTS, truncate_dim=8, normalize_embeddings=True), device
        )
        assert_close(llm.embed(tiny.TEXT * 2, truncate=True), model.encode([tiny.TEXT * 2]), device)
        assert_close(llm.embed(model.tokenizer(TEXTS)["input_ids"]), model.encode(TEXTS, prompt=""), device)
        alone = np.concatenate([llm.embed(text) for text in TEXTS])
        assert_close(alone, together[: len(TEXTS)], device)
        assert device != "cpu" or (alone == together[: len(TEXTS)]).all()
        with pytest.raises(llmc.RequestError, match=r"cannot generate. It can embed"):
            llm.generate("Hello")


@pytest.mark.parametrize("device", parity.DEVICES)
@pytest.mark.parametrize(
    ("model_type", "mode"),
    [("qwen3", "lasttoken"), *(slow(*one) for one in pooled.ENCODERS.items()), slow("llama", "mean")],
)
def test_other_embedders(build, tmp_path, device, model_type, mode):
    model = pooled.save_embedder(tmp_path, model_type, mode, normalized=False)
    chunk = 50 if mode == "lasttoken" else 256  # only the last token's state can wait for a later step
    with opened(build, tmp_path, device, overrides=f"prefill_chunk_size={chunk}") as llm:
        for _ in range(2):  # the second time, a decoder finds its prefixes in the cache
            assert_close(llm.embed(TEXTS), model.encode(TEXTS), device)


@pytest.mark.soak
def test_the_last_token_of_a_model_with_shared_kv(build, tmp_path, monkeypatch):
    monkeypatch.setattr(tiny, "SHAPE", tiny.SHAPE | gemma4.SMALL)
    model = pooled.save_embedder(tmp_path, "gemma4_text", "lasttoken", normalized=False)
    with opened(build, tmp_path, overrides="prefill_chunk_size=50") as llm:
        assert_close(llm.embed(TEXTS), model.encode(TEXTS), "cpu")


@pytest.mark.parametrize(("model_type", "mode", "chunk"), [("qwen3", "lasttoken", 50), slow("bert", "max", 256)])
def test_overlapped_steps_give_the_same_vectors(build, tmp_path, model_type, mode, chunk):
    """A GPU's way of scheduling, on the CPU."""
    model = pooled.save_embedder(tmp_path, model_type, mode, normalized=False)
    folder, library = built(build, tmp_path)
    overrides = {"prefill_chunk_size": chunk, "max_num_sequence": 4}
    deployment = prepare(folder, model_lib=library, device="cpu", overrides=overrides)
    with contextlib.closing(Executor(deployment)) as executor:
        executor.overlap_scheduling = True
        engine, vectors = Engine(executor), {}
        for number, ids in enumerate(model.tokenizer(TEXTS * 2)["input_ids"]):
            engine.add(EngineRequest(number, ids, 0, pooled=Pooled(-1 if mode == "lasttoken" else 0)))
        while engine.busy:
            vectors |= {number: np.frombuffer(vector, np.float32) for number, (vector,) in engine.step().scores}
            engine.scheduler.audit()
    assert_close(np.array([vectors[number] for number in sorted(vectors)]), model.encode(TEXTS * 2), "cpu")


RERANKERS = {
    "xlm-roberta": lambda folder: pooled.save_classifier(folder, "xlm-roberta"),
    "judge": lambda folder: pooled.save_judge(folder, "qwen3"),
    "bert": lambda folder: pooled.save_classifier(folder, "bert"),
    "untyped": lambda folder: pooled.save_classifier(folder, "bert", input_names=["input_ids", "attention_mask"]),
    "qwen3": lambda folder: pooled.save_classifier(folder, "qwen3", pooled.JUDGING),
    "llama": lambda folder: pooled.save_classifier(folder, "llama"),
}


@pytest.mark.parametrize("device", parity.DEVICES)
@pytest.mark.parametrize("kind", ["bert", "untyped", "judge", slow("xlm-roberta"), slow("qwen3"), slow("llama")])
def test_rerankers(build, tmp_path, device, kind):
    model, allowed = RERANKERS[kind](tmp_path), 1e-5 if device == "cpu" else 3e-3
    expected = model.predict([(QUERY, text) for text in TEXTS])
    assert np.ptp(expected) > 10 * allowed
    with opened(build, tmp_path, device) as llm:
        np.testing.assert_allclose(llm.rerank(QUERY, TEXTS), expected, atol=allowed)
        with pytest.raises(llmc.RequestError, match=r"documents\[1\] has \d+ tokens with the query"):
            llm.rerank(QUERY, ["Short.", tiny.TEXT * 2])
        for query in (QUERY, TEXTS[5], tiny.TEXT * 3)[: 1 if kind in ("judge", "qwen3") else 3]:
            cut = llm.rerank(query, [tiny.TEXT * 2], truncate=True)
            np.testing.assert_allclose(cut, model.predict([(query, tiny.TEXT * 2)]), atol=allowed)


@pytest.mark.soak
def test_an_adapter_on_an_encoder(build, tmp_path, monkeypatch):
    model = pooled.save_embedder(tmp_path, "bert", "cls")
    plain = model.encode(TEXTS)
    tuned = adapters.adapted(
        model[0].auto_model,
        tmp_path / "adapter",
        r=4,
        target_modules=["query", "value", "dense"],
    )
    model[0].model = tuned.merge_and_unload()
    with opened(build, tmp_path, adapter={"tuned": tmp_path / "adapter"}) as llm:
        assert_close(llm.embed(TEXTS, model="tuned"), model.encode(TEXTS), "cpu")
        assert_close(llm.embed(TEXTS), plain, "cpu")
        assert np.abs(plain - model.encode(TEXTS)).max() > 0.01


def test_a_merged_adapter_brings_its_own_pooling_and_prompts(build, tmp_path):
    prompts = {"prompts": {"sts": "Alike: "}, "default_prompt_name": "sts"}
    model = pooled.save_embedder(tmp_path, "bert", "mean", **prompts)
    tiny.edit_json(tmp_path / "config_sentence_transformers.json", **prompts)
    model[0].model = adapters.adapted(model[0].auto_model, tmp_path, r=4, target_modules=["value"]).merge_and_unload()
    tiny.edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=str(tmp_path / "base"))
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).unlink()
    assert model_origin(str(tmp_path)).default_quantization == "q0f16"
    with opened(build, tmp_path) as llm:
        assert_close(llm.embed(TEXTS), model.encode(TEXTS), "cpu")
        assert_close(llm.embed(TEXTS, input_type="query"), model.encode_query(TEXTS), "cpu")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    pooled.save_embedder(folder, "bert", "mean", dense=True)
    return folder


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "weightedmean"),
        ("1_Pooling/config.json", {"pooling_mode": ["mean", "cls"]}, "pooling_mode"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.modules.activation.GELU"}, "GELU"),
        ("2_Dense/config.json", {"out_features": 64}, r"projection 0 .*\(72, 128\)"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("config.json", {"architectures": ["BertForSequenceClassification"]}, "2 labels"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("sentence_bert_config.json", {"config_args": {"hidden_act": "relu"}}, "config_args.hidden_act"),
        ("modules.json", {"type": "sentence_transformers.models.LSTM"}, "LSTM"),
        ("modules.json", {"path": "../other"}, "within the checkpoint"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(saved, tmp_path, file, changes, named):
    before = (saved / file).read_text()
    edited = json.loads(before)
    (edited[2] if isinstance(edited, list) else edited).update(changes)
    (saved / file).write_text(json.dumps(edited))
    try:
        with pytest.raises(llmc.LlmcError, match=named):
            convert_weight(str(saved), tmp_path, None)
    finally:
        (saved / file).write_text(before)


def test_the_default_scheme_of_an_encoder_has_16_bits(saved, tmp_path):
    assert convert_weight(str(saved), tmp_path, None).format.name == "q0f16"
