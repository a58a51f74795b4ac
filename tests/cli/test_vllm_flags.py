"""vLLM's launch lines: what each flag becomes, and that such a line starts a server."""

import shlex

import click
import pytest

from llmc.cli import serve
from llmc.errors import LlmcError
from tests import foreign, tiny
from tests.commands import llmc, refused
from tests.runtime.server.harness import Server


def options(line):
    return serve.command.make_context("serve", shlex.split(line)).params


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m -tp 2 --max_model_len=32K", {"overrides": {"tensor_parallel_shards": "2", "context_window_size": "32768"}}),
        ("m --max-num-batched-tokens 1.5k", {"overrides": {"prefill_chunk_size": "1500"}, "mode": "server"}),
        ("m --max-model-len auto --mode local", {"overrides": "", "mode": "local"}),
        ("m --overrides 'a=1' --max-num-seqs 9", {"overrides": {"a": "1", "max_num_sequence": "9"}}),
        ("m -dp 4 --dtype half", {"data_parallel_size": 4, "dtype": "float16", "mode": "local"}),
        ("--model org/m --revision v1", {"model": "HF://org/m@v1", "served_model_name": "org/m", "model_lib": None}),
        ("org/m:Q4_0 --revision v1 --served-model-name a", {"model": "HF://org/m@v1:Q4_0", "served_model_name": "a"}),
        ("m --served-model-name a b c", {"served_model_name": "a", "served_model_alias": ("b", "c")}),
        ("--model m --served-model-name a b", {"model": "m", "served_model_alias": ("b",), "model_lib": None}),
        (
            """m --lora-modules '{"name": "a", "path": "x"}' '{"name": "b", "path": "y"}'""",
            {"lora_modules": ("a=x", "b=y")},
        ),
        ("--served-model-name a m", {"served_model_name": "a", "model": "m"}),
        ("m --lora-modules a=x b=y c=z --enable-lora", {"lora_modules": ("a=x", "b=y", "c=z")}),
        ("m --no-enable-prefix-caching --load-format dummy", {"prefix_cache_mode": "disable", "random_weights": True}),
        ("m --allowed-origins '[\"*\"]' -pp 1", {"allow_origins": ["*"]}),
        (
            """m --speculative-config '{"model": "org/small", "num_speculative_tokens": 3}'""",
            {
                "speculative_mode": "small_draft",
                "additional_models": "org/small",
                "overrides": {"spec_draft_length": "3"},
            },
        ),
        (
            "m --con h:1 --too hermes --ser a",
            {"controller": "h:1", "tool_call_parser": "hermes", "served_model_name": "a"},
        ),
    ],
)
def test_flags_become_llmcs_own(line, expected):
    assert {key: value for key, value in options(line).items() if key in expected} == expected


def test_model_beside_the_argument_is_still_short_for_the_library():
    found = options("m --model lib.so")
    assert (found["model"], str(found["model_lib"])) == ("m", "lib.so")


@pytest.mark.parametrize(
    "flags",
    [
        "--enforce-eager",
        "--no-enforce-eager",
        "--trust-remote-code",
        "--enable-auto-tool-choice",
        "--tokenizer-mode mistral",
        "--limit-mm-per-prompt image=0 audio=0",
        "--limit-mm-per-prompt.video 0",
        "--seed 0",
        "--dtype auto",
    ],
)
def test_a_flag_with_no_meaning_here_gets_a_note_and_changes_nothing(capsys, flags):
    assert options(f"m {flags}") == options("m")
    assert capsys.readouterr().err.startswith(f"Ignoring {flags.split()[0].partition('.')[0]}")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-pp 2", "cannot honour --pipeline-parallel-size"),
        ("--hf-token hf_secret", "Set HF_TOKEN"),
        ("""--speculative-config '{"method": "mtp"}'""", "the method 'mtp'. It has ngram"),
        ("--speculative-config [", "takes a JSON object"),
        ("--api-key one hf_secret", "takes one --api-key"),
        ("--dtype int8", "--dtype must be one of"),
        ("-tp 2 --overrides tensor_parallel_shards=4", "Give it once"),
        ("--max-model-lne 9", "Did you mean --max-model-len?"),
        ("--enable-sleep-mode", "has no option --enable-sleep-mode."),
        ("--max-logprobs 5", "has no option --max-logprobs."),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_no_false_lead(flags, words):
    with pytest.raises((LlmcError, click.UsageError)) as caught:
        options(f"m {flags}")
    message = str(caught.value)
    assert words in message and "hf_secret" not in message and ("mean" in message) == ("mean" in words)


def test_a_config_file_gives_way_to_the_command_line(tmp_path):
    text = "model: org/m\nport: 9\nmax_num_seqs: 3\nenable-prefix-caching: false\nrandom-weights: false\nhost:\n"
    text += "lora-modules: [a=x, b=y]\nspeculative-config:\n  method: ngram\nserved-model-name: [one, two]\n"
    (path := tmp_path / "my settings.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    flags = "--max-num-seqs 3 --no-enable-prefix-caching --lora-modules a=x b=y --speculative-mode ngram"
    flags += " --served-model-name one two"
    assert options(f"--config '{path}'") == options(f"org/m --port 9 {flags}")
    assert options(f"other --port 10 --config '{path}'") == options(f"other --port 10 {flags}")
    own = "--prefix-cache-mode radix --speculative-mode disable --served-model-name z --lora-modules c=z"
    assert options(f"--config '{path}' {own}") == options(f"org/m --port 9 --max-num-seqs 3 {own}")
    for text, words in (
        ("api-key: [a, b]", "takes one value"),
        ("port: 1\napi-key: @secret", "not valid YAML at line 2.\n"),
        ("max-num-seq: 1", "Did you mean --max-num-seqs"),
        ("a: [", "not valid YAML"),
        ("- a", "should"),
    ):
        path.write_text(text)
        refused(f"serve m --config '{path}'", str(path), words)


def test_vllms_key_is_required_with_its_flags_and_otherwise_not_dropped_in_silence(monkeypatch, capsys):
    monkeypatch.setenv("VLLM_API_KEY", "k")
    assert (options("m -tp 2")["api_key"], options("m -tp 2 --api-key own")["api_key"]) == ("k", "own")
    assert options("m")["api_key"] is None and "needs no key" in capsys.readouterr().err


def test_the_dtype_and_the_stored_format_are_held_to(tmp_path):
    checkpoint = foreign.save(tmp_path / "m", tiny.SHAPE | {"model_type": "llama"}, {})
    plan = f"plan {checkpoint} --device-memory 8GiB"
    assert "q0bf16" in llmc(f"{plan} --dtype bfloat16 --port 1 --reasoning-parser qwen3").stdout
    refused(f"{plan} --dtype bfloat16 --quantization q4f16_1", "computes in float16")
    refused(f"{plan} --quantization fp8", "is not quantized")
    tiny.edit_json(checkpoint / "config.json", quantization_config={"quant_method": "fp8"}, dtype="float16")
    assert "Ignoring --quantization fp8" in llmc(f"{plan} -q fp8").stderr


def test_a_launch_line_starts_a_server_with_its_sizes_and_names(build):
    built = build(shards=2)
    flags = "--tensor-parallel-size 2 --max-model-len 1K --max-num-seqs 6 --gpu-memory-utilization 0.5 --dtype float32"
    flags += " --enable-auto-tool-choice --tool-call-parser qwen3_coder --reasoning-parser qwen3 --trust-remote-code"
    flags += " --served-model-name tiny small"
    with Server([built.folder, "--model-lib", built.library], *flags.split(), rigged=False) as server:
        models = server.request("/v1/models").json()["data"]
        assert [(model["id"], model["max_model_len"]) for model in models] == [("tiny", 1024), ("small", 1024)]
        assert server.complete(model="small", ignore_eos=True).usage.completion_tokens == 8
        assert all(words in server.log for words in ("2 shards", "max_num_sequence 6", "0.5 of", "qwen3_xml", "think"))
