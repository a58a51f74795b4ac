"""`llmc convert_weight` and `llmc gen_config`: what they write, and what they refuse."""

import tracemalloc

import numpy as np
import pytest
import safetensors
import torch
import transformers

from llmc import LLM
from llmc.compiler.convert import weights
from llmc.config import ModelConfig
from llmc.conv_templates import render
from llmc.runtime.frontend.tokenizer import load_tokenizer
from llmc.weights import StoredWeights
from tests import foreign, parity, tiny
from tests.commands import llmc, refused


@pytest.fixture
def source(tmp_path):
    return tiny.save_checkpoint(tmp_path / "in")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "dist/out"


@pytest.mark.parametrize(
    ("scheme", "dtype", "most_error"),
    [
        ("q4f16_1", torch.float16, 0.09),
        ("q4bf16_1", torch.bfloat16, 0.09),
        ("q4f32_1", torch.float32, 0.09),
        ("q8f16_1", torch.float16, 0.006),
        ("q0f16", torch.float16, 3e-4),
        ("q0bf16", torch.bfloat16, 2e-3),
        ("q0f32", torch.float32, 0),
    ],
)
def test_each_scheme_writes_safetensors_close_to_the_checkpoint(source, out, scheme, dtype, most_error):
    printed = llmc(f"convert_weight {source} --quantization {scheme} -o {out}").stdout
    with safetensors.safe_open(out / "weights.safetensors", "pt") as file:
        assert file.metadata()["llmc_format_version"] == "1"
        assert file.get_tensor("layers.0.qkv." + ("weight" if "q0" in scheme else "scales")).dtype == dtype
        size = sum(file.get_tensor(name).nbytes for name in file.keys())  # noqa: SIM118
    exact = tiny.reference(source)
    assert f"{size / 1e6:.1f} MB, {8 * size / exact.num_parameters():.2f} bits a weight" in printed
    for ours, theirs in zip(tiny.reference(source, out).parameters(), exact.parameters(), strict=True):
        assert (ours - theirs).norm() <= most_error * theirs.norm()


@pytest.mark.parametrize(
    ("tied", "flag", "bits"), [(True, "", 8), (False, "", 4), (True, "--embedding-bits 4", 4), (False, "--emb=8", 8)]
)
def test_embedding_bits(tmp_path, out, tied, flag, bits):
    source = tiny.save_checkpoint(tmp_path / "in", tie_word_embeddings=tied)
    llmc(f"convert_weight {source} --quantization q4f16_1 {flag} -o {out}")
    llmc(f"gen_config {source} --quantization q4f16_1 -o {out}")
    assert StoredWeights(out)["embed.codes"].shape == (512, 128 * bits // 8)
    assert ModelConfig.load(out).quantization.embedding_bits == bits


def test_a_stored_head_is_used_although_the_config_ties_it(build, source, caplog):
    model = tiny.reference(source)
    tiny.edit_json(source / "config.json", tie_word_embeddings=True)
    with foreign.built_from(build, source, "q0f32").executor() as executor:
        assert parity.largest_error(executor, model) < 1e-3
    assert "another head is stored" in caplog.text


def test_memory_follows_the_largest_tensor(tmp_path, out):
    peaks = []
    for layers in (2, 24):
        source = tiny.save_checkpoint(tmp_path / str(layers), num_hidden_layers=layers)
        tracemalloc.start()
        weights.convert_weight(str(source), out, "q0f32")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < (out / "weights.safetensors").stat().st_size / 10


def test_an_interrupted_run_spoils_no_earlier_result(source, out, monkeypatch):
    weights.convert_weight(str(source), out, "q0f16")
    before, real = (out / "weights.safetensors").read_bytes(), weights.stored_tensors

    def interrupted(modules, module, *rest):
        if module.layer == 1:
            assert (out / "weights.safetensors").read_bytes() == before  # what a kill would leave
            raise KeyboardInterrupt
        return real(modules, module, *rest)

    monkeypatch.setattr(weights, "stored_tensors", interrupted)
    with pytest.raises(KeyboardInterrupt):
        weights.convert_weight(str(source), out, "q4f16_1")
    assert {path.name: path.read_bytes() for path in out.iterdir()} == {"weights.safetensors": before}


@pytest.mark.parametrize("scheme", ["q4f16_1", "q4bf16_1", "q4f32_1", "q4f16_cal"])
def test_groups_of_zeros_and_of_tiny_weights_stay_finite(build, tmp_path, out, scheme):
    model = tiny.tiny_model()
    for weight in (weight.data for weight in model.parameters() if weight.ndim == 2):
        weight[3, :32], weight[3, 32:64], weight[5] = 0, 1e-30, 0
    source = foreign.save(tmp_path / "in", model.config.to_dict(), foreign.state_of(model))
    flags = "--calibration-tokens 64" if scheme == "q4f16_cal" else ""
    llmc(f"convert_weight {source} --quantization {scheme} {flags} -o {out}")
    llmc(f"gen_config {source} -o {out}")
    assert all(np.isfinite(weight).all() for weight in tiny.stored_weights(out).values())
    dtype = ModelConfig.load(out).quantization.dtype
    with foreign.Built(source, out, build.library(out), "cpu").executor() as executor:
        parity.assert_as_close_as_rounding_allows(executor, tiny.reference(source, out), dtype, True)


def test_gen_config_takes_its_flags_and_needs_no_weights(source, out):
    (source / "model.safetensors").unlink()
    tiny.edit_json(source / "generation_config.json", temperature=0.6, top_p=0.9)
    sizes = "--tensor-parallel-shards 2 --context-window-size 300 --prefill-chunk-size 64 --max-batch-size 5"
    llmc(f"gen_config {source}/config.json --quantization q4bf16_1 {sizes} -o {out}")
    config = ModelConfig.load(out)
    assert (config.tensor_parallel_shards, config.context_window_size) == (2, 300)
    assert (config.prefill_chunk_size, config.max_batch_size) == (64, 5)
    assert (config.sampling.temperature, config.sampling.top_p) == (0.6, 0.9)
    assert (out / "chat_template.jinja").read_text() == tiny.CHAT_TEMPLATE
    assert {path.name for path in out.iterdir()} == {"llmc-config.json", "tokenizer.json", "chat_template.jinja"}


def test_stops_of_both_configs_end_an_answer_and_a_template_file_gives_the_reference_ids(build, source):
    tiny.edit_json(source / "generation_config.json", eos_token_id=[2, 7])
    tiny.edit_json(source / "tokenizer_config.json", chat_template=...)
    (source / "chat_template.jinja").write_text(
        "{% for m in messages %}\n<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}\n"
        "  {% generation %}\n{{ m.content }}{{ eos_token }}\n  {% endgeneration %}\n"
        "{% else %}\n{{ m.content | tojson }}<|im_end|>\n{% endif %}\n{% endfor %}\n"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}\n"
    )
    built = foreign.built_from(build, source, "q0f32")
    messages = [{"role": role, "content": "Hello, <café>"} for role in ("user", "assistant", "user")]
    prompt = transformers.AutoTokenizer.from_pretrained(source).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    with LLM(built.folder, model_lib=built.library, device="cpu") as llm:
        for token, reason in ((2, "stop"), (7, "stop"), (8, "length")):
            assert llm.generate("The", max_tokens=3, logit_bias={str(token): 100})[0].finish_reason == reason
        options = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
        (chat,), (plain,) = llm.chat(messages, **options), llm.generate(prompt, **options)
        assert (chat.prompt_tokens, chat.token_ids) == (len(prompt), plain.token_ids)
    text = render((built.folder / "chat_template.jinja").read_text(), messages, eos_token="<|im_end|>")
    assert load_tokenizer(built.folder).encode(text, add_special_tokens=False) == prompt


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("convert_weight {source} --quantization q4f16 -o {out}", ["'q4f16'", "Did you mean q4f16_1?"]),
        ("convert_weight {source} -o {out}", ["--quantization", "q4f16_1"]),
        ("convert_weight {source}/typo --quantization q0f16 -o {out}", ["typo does not exist"]),
        ("convert_weight {source}/.. --quantization q0f16 -o {out}", ["no config.json"]),
        ("convert_weight {source} --quantization q0f16 -o {source}", ["own folder"]),
        ("convert_weight {source} --quantization q0f16 -o {source}/config.json", ["is a file"]),
        ("convert_weight {source} --quantization q4f16_1 --embedding-bits 6 -o {out}", ["4 or 8"]),
        ("convert_weight {source} --quantization q4f16_1 --calibration-text x -o {out}", ["only q4f16_cal"]),
        ("convert_weight {source} --quantization q4f16_cal --calibration-text x -o {out}", ["cannot read x"]),
        ("gen_config {source} --quantization q0f16 --conv-template chatlm -o {out}", ["Did you mean chatml?"]),
        ("gen_config {source} --quantization q0f16 --conv-template own.jinja -o {out}", ["cannot read own.jinja"]),
    ],
)
def test_bad_commands_name_the_cause_and_write_nothing(source, out, line, words):
    refused(line.format(source=source, out=out), *words)
    assert not list(out.glob("*"))


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{% for m in messages %}", ["not valid Jinja"]),
        ("{{ raise_exception('no users') }}", ["no users", "--conv-template"]),
        ("Hello", ["leaves the user's message out"]),
        ("{{ messages.pop() }}", ["failed on this conversation"]),
    ],
)
def test_a_faulty_template_shows_at_gen_config(source, out, template, words):
    tiny.edit_json(source / "tokenizer_config.json", chat_template=template)
    refused(f"gen_config {source} --quantization q0f16 -o {out}", *words)
    assert not out.exists()


def test_a_template_that_writes_only_the_first_message_gets_a_note(source, out, caplog):
    tiny.edit_json(source / "tokenizer_config.json", chat_template="Q: {{ messages[0].content }}\nA:")
    llmc(f"gen_config {source} --quantization q0f16 -o {out}")
    assert "later messages will be left out" in caplog.text and (out / "chat_template.jinja").exists()
