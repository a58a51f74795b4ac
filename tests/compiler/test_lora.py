"""LoRA adapters against PEFT: served beside their base, or merged into it."""

import contextlib
import shutil
from array import array

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from llmc.adapters import ADAPTER_FILE, read_adapter
from llmc.compiler.convert.adapter import convert_adapter
from llmc.compiler.convert.weights import convert_weight
from llmc.compiler.gen_config.config import gen_config
from llmc.errors import LlmcError
from llmc.runtime.deploy.deployment import prepare
from llmc.runtime.executor.executor import Executor
from llmc.runtime.messages.step import SamplingParams, Span
from tests import adapters, foreign, gemma4, parity, tiny
from tests.compiler.checkpoint.gguf.test_weights import Q4_K_M, quantized_qwen


def library_for(build, folder, device, shards):
    return build.library(folder, device, tensor_parallel_shards=shards, max_lora_rank=32)


@contextlib.contextmanager
def serving(build, folder, sources, work, device="cpu", shards=1):
    """An executor with those adapters in its first slots."""
    library = library_for(build, folder, device, shards)
    device = "cpu" if device == "cpu" else "cuda:" + ",".join("0" * shards)
    overrides = {"max_loras": len(sources), "gpu_memory_utilization": 0.3}
    with contextlib.closing(
        Executor(prepare(folder, model_lib=library, device=device, overrides=overrides))
    ) as executor:
        for slot, source in enumerate(sources):
            convert_adapter(str(source), folder, work / f"converted-{slot}")
            executor.load_adapter(slot, work / f"converted-{slot}" / ADAPTER_FILE)
        yield executor


def worst_errors(executor, references):
    """Text N runs with slot N - 1, all in the same steps. Gives the error of each one's worst token."""
    schedule = np.array(parity.SCHEDULE)[:, : len(references)]
    text = np.random.default_rng(0).integers(512, size=schedule.sum(0).max()).tolist()
    expected = [tiny.reference_logits(reference, text) for reference in references]
    assert all(parity.token_errors(one, expected[0]).mean() > 0.15 for one in expected[1:]), (
        "an adapter does too little"
    )
    errors = np.zeros(len(references))
    for counts, ends in zip(schedule, schedule.cumsum(0), strict=True):
        spans = []
        for number in np.flatnonzero(counts).tolist():
            start, pages = int(ends[number] - counts[number]), array("i", range(8 * number, 8 * number + 8))
            tokens = text[start : ends[number]]
            windows = executor.limits.window_pages_for(pages)
            spans.append(Span(number, tokens, start, pages, SamplingParams(), windows, sample=True, targets=tokens[1:]))
            spans[-1].adapter = number - 1
        parts = np.split(executor.logits(spans), np.cumsum([len(span.tokens) for span in spans]))
        for span, logits in zip(spans, parts, strict=False):
            error = parity.token_errors(logits, expected[span.seq_index][span.start :][: len(logits)]).max()
            errors[span.seq_index] = np.maximum(errors[span.seq_index], error)
    return errors


def converted(checkpoint, folder, quantization="q0f32", **options):
    convert_weight(str(checkpoint), folder, quantization, **options)
    gen_config(str(checkpoint), folder, quantization)
    return folder


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("device", parity.DEVICES)
def test_three_adapters_and_the_base_in_the_same_steps(build, tmp_path, device, shards):
    quantization, allowed = ("q0f32", 1e-4) if device == "cpu" else ("q0f16", 0.01)
    gen_config(str(build.checkpoint()), folder := tmp_path / "model", quantization)
    library_for(build, folder, device, shards)  # --compile-for stops here, and has no weights
    convert_weight(str(build.checkpoint()), folder, quantization)
    base = tiny.reference(build.checkpoint())
    tuned = adapters.three(base, tmp_path)
    with serving(build, folder, [tmp_path / name for name in tuned], tmp_path, device, shards) as executor:
        assert worst_errors(executor, [base, *tuned.values()]).max() < allowed
        (line,) = (line for line in executor.plan.lines if line.name == "LoRA adapters")
        assert line.nbytes >= 3 * executor.deployment.metadata.lora.slot_bytes > 0


@pytest.mark.parametrize("device", parity.DEVICES)
def test_over_weights_whose_columns_are_reordered(build, tmp_path, device):
    """GPTQ's activation order is folded into `up`, and makes two shards gather the inputs of `out`."""
    base = tiny.tiny_model()
    checkpoint = foreign.save(tmp_path / "gptq", *foreign.packed(base, "gptq", shuffled=True))
    folder = converted(checkpoint, tmp_path / "model", None, embedding_bits=8)
    tuned = adapters.adapted(base, tmp_path / "rs", **adapters.THREE["rs"])
    with serving(build, folder, [tmp_path / "rs"], tmp_path, device, shards=2) as executor:
        without, with_it = worst_errors(executor, [base, tuned])
    assert with_it < 1.5 * without < 0.15  # the base has errors of its own, from rounding its inputs


@pytest.mark.soak
def test_over_a_gguf_whose_values_have_a_format_of_their_own(build, tmp_path):
    base, file = quantized_qwen(tmp_path / "model.gguf", Q4_K_M)
    folder = converted(file, tmp_path / "model", None)
    tuned = adapters.adapted(base, tmp_path / "adapter", r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"])
    with serving(build, folder, [tmp_path / "adapter"], tmp_path) as executor:
        assert "layers.1.qkv.from2" in [matrix.name for matrix in executor.deployment.metadata.lora.matrices]
        without, with_it = worst_errors(executor, [base, tuned])
    assert with_it < 1.5 * without < 0.15


OTHERS = {
    "gpt2": ({}, {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}),
    "phi3": ({}, {"target_modules": "all-linear"}),
    "glm4": ({"head_dim": 32}, {"target_modules": "all-linear"}),
    "gemma4_text": (gemma4.SMALL, {"target_modules": r".*layers.*_(proj|gate|projection)"}),  # with shared KV
}


@pytest.mark.parametrize("family", ["gpt2", *(pytest.param(name, marks=pytest.mark.soak) for name in list(OTHERS)[1:])])
def test_families_that_store_their_matrices_otherwise(build, tmp_path, family):
    checkpoint = build.checkpoint(family, **OTHERS[family][0])
    base, folder = tiny.reference(checkpoint), converted(checkpoint, tmp_path / "model")
    tuned = adapters.adapted(base, tmp_path / "adapter", r=8, lora_alpha=8, **OTHERS[family][1])
    with serving(build, folder, [tmp_path / "adapter"], tmp_path) as executor:
        assert worst_errors(executor, [base, tuned]).max() < 1e-4
    merged = converted(checkpoint, tmp_path / "merged", adapter=str(tmp_path / "adapter"))
    assert_same_weights(merged, merged_by_peft(tuned, tmp_path))


def merged_by_peft(tuned, work):
    tuned.merge_and_unload().save_pretrained(work / "by-peft")
    convert_weight(str(work / "by-peft"), work / "by-peft-converted", "q0f32")
    return work / "by-peft-converted"


def assert_same_weights(first, second):
    ours, theirs = tiny.stored_weights(first), tiny.stored_weights(second)
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-6, err_msg=name)


@pytest.fixture(scope="module")
def base(build):
    return tiny.reference(build.checkpoint())


@pytest.fixture(scope="module")
def folder(build, tmp_path_factory):
    return converted(build.checkpoint(), tmp_path_factory.mktemp("base") / "model")


@pytest.mark.parametrize("beside", ["nothing", "config", "weights"])
def test_converting_an_adapter_merges_it(build, base, tmp_path, caplog, beside):
    adapter = tmp_path / "adapter"
    tuned = adapters.adapted(base, adapter, **adapters.THREE["patterned"])
    if beside == "weights":
        shutil.copytree(build.checkpoint(), adapter, dirs_exist_ok=True)
    elif beside == "config":
        shutil.copy(build.checkpoint() / "config.json", adapter)
    assert_same_weights(converted(adapter, tmp_path / "merged"), merged_by_peft(tuned, tmp_path))
    assert f"merging the LoRA adapter in {adapter}" in caplog.text
    assert (tmp_path / "merged/tokenizer.json").exists()


def test_an_adapter_is_merged_into_weights_from_elsewhere(build, base, tmp_path):
    tuned = adapters.adapted(base, tmp_path / "adapter", **adapters.THREE["narrow"])
    tiny.edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=None)
    convert_weight(str(tmp_path / "adapter"), tmp_path / "merged", "q0f32", weights=str(build.checkpoint()))
    assert_same_weights(tmp_path / "merged", merged_by_peft(tuned, tmp_path))


@pytest.mark.parametrize(("rslora", "scale"), [(True, 8), (False, 2)])
def test_the_scale_of_rank_16_and_alpha_32(base, folder, tmp_path, rslora, scale):
    adapters.adapted(base, tmp_path, r=16, lora_alpha=32, use_rslora=rslora, target_modules=["o_proj"])
    convert_adapter(str(tmp_path), folder, tmp_path / "out")
    saved = load_file(tmp_path / "adapter_model.safetensors")
    b = saved["base_model.model.model.layers.0.self_attn.o_proj.lora_B.weight"]
    np.testing.assert_array_equal(dict(read_adapter(tmp_path / "out" / ADAPTER_FILE))["layers.0.out"].b, scale * b)


def test_an_adapter_for_another_base_is_refused_with_both_shapes(build, folder, tmp_path):
    adapters.adapted(tiny.tiny_model(hidden_size=64), tmp_path, r=4, target_modules=["q_proj"])
    message = r"model\.layers\.0\.self_attn\.q_proj\.lora_A\.weight is \[4, 64\], and this model needs \[4, 128\]"
    with pytest.raises(LlmcError, match=message):
        convert_adapter(str(tmp_path), folder, tmp_path / "out")
    with pytest.raises(LlmcError, match=message):
        convert_weight(str(build.checkpoint()), tmp_path / "out", "q0f32", adapter=str(tmp_path))


@pytest.mark.parametrize(
    ("config", "edits", "named"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"modules_to_save": ["norm"]}, {}, "modules_to_save"),
        ({"target_modules": ["lm_head"]}, {}, "changes lm_head"),
        ({"target_modules": ["embed_tokens"]}, {}, "lora_embedding_A"),
        ({}, {"bias": "all"}, "bias"),
        ({}, {"peft_type": "IA3"}, "peft_type"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({}, {"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({}, {"r": 2}, "has rank 4, and r or rank_pattern"),
        ({}, {"alpha_pattern": {"(": 1}}, "alpha_pattern"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(base, folder, tmp_path, config, edits, named):
    adapters.adapted(base, tmp_path, **{"r": 4, "target_modules": ["q_proj"]} | config)
    tiny.edit_json(tmp_path / "adapter_config.json", **edits)
    with pytest.raises(LlmcError, match=named):
        convert_adapter(str(tmp_path), folder, tmp_path / "out")


def test_a_damaged_adapter_is_refused(base, folder, tmp_path):
    adapters.adapted(base, tmp_path, r=4, target_modules=["q_proj"])
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    tensors[min(tensors)][0, 0] = np.nan
    save_file(tensors, path)
    with pytest.raises(LlmcError, match="NaN"):
        convert_adapter(str(tmp_path), folder, tmp_path / "out")
