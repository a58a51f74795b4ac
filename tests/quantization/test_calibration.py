"""Calibration a stage at a time, and the schemes that give each matrix its own width."""

import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from llmc.compiler.checkpoint.checkpoint import Checkpoint
from llmc.compiler.gen_config.config import read_config
from llmc.compiler.weight_layout import layout, parameter_count, stored_bytes
from llmc.config import ModelConfig
from llmc.offline import calibration, stages
from llmc.quantization import allocation, calibrated
from llmc.runtime.deploy.deployment import prepare
from llmc.runtime.messages.request import EngineRequest
from llmc.targets import choose_target
from llmc.weights import StoredWeights
from tests import foreign, hybrids, parity, predictable, tiny
from tests.commands import llmc, refused
from tests.quantization.test_eval import log_probabilities, windows_of


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(random.Random(0).choices(tiny.TEXT.split(), k=4000)))
    return tmp_path / "text.txt"


@pytest.fixture
def calibrate(build, text, monkeypatch):
    """Gives the command for a checkpoint. Stages' libraries are kept with the other tests'."""
    usual = calibration.stage_library
    monkeypatch.setattr(calibration, "stage_library", lambda config, target, _: usual(config, target, build.libraries))
    return lambda source: f"convert_weight {source} --calibration-text {text} --calibration-tokens 1024"


def bits_per_weight(specs, format):
    return 8 * stored_bytes(layout(specs, format)) / parameter_count(specs)


@pytest.mark.parametrize(
    ("model_type", "device"),
    [
        ("llama", "cpu"),
        pytest.param("gpt2", "cpu", marks=pytest.mark.soak),
        pytest.param("llama", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_each_stage_sees_the_inputs_that_transformers_does_in_however_many_passes(
    build, calibrate, tmp_path, monkeypatch, model_type, device
):
    source, expected, seen = build.checkpoint(model_type), [], []
    if build.compile_for:
        config = stages.stage_config(read_config(str(source), "q0f16"), range(1), 2, 512)
        pytest.skip(f"compiled {calibration.stage_library(config, choose_target(device, build.compile_for), None)}")
    usual, journal = calibrated.quantize, calibration.Journal
    monkeypatch.setattr(
        calibrated, "quantize", lambda w, h, format: seen.append(h.cpu().numpy()) or usual(w, h, format)
    )
    monkeypatch.setattr(
        journal, "stream", lambda self, usual=journal.stream: expected.append(self.progress) or usual(self)
    )
    for memory in (1, 1 << 30):
        monkeypatch.setattr(calibration.Calibrator, "_room", lambda _, memory=memory: memory)
        llmc(f"{calibrate(source)} --quantization q4f16_cal --device {device} -o {tmp_path / 'out'}")
    model, windows, inputs = tiny.reference(source), torch.tensor(expected[0].windows), []
    for name, module in model.named_modules():
        if name.endswith(("q_proj", "o_proj", "up_proj", "down_proj", "c_attn", "c_proj", "c_fc")):
            module.register_forward_pre_hook(lambda _, x: inputs.append(x[0].flatten(0, 1).numpy()))
    log_probabilities(model, windows)
    for ours, x in zip(seen, 2 * inputs, strict=True):
        np.testing.assert_allclose(ours, x.T @ x, atol=2e-4 * (x * x).sum(0).max())
    errors = tiny.stored_weights(tmp_path / "out")["layers.1.down.weight"]
    right = (modules := Checkpoint(str(source)).modules()).matrix(modules.named["layers.1.down"])
    assert np.linalg.norm((errors - right) @ inputs[-1].T) < 0.08 * np.linalg.norm(right @ inputs[-1].T)


def test_an_interrupted_calibration_resumes_and_gives_the_same_file(build, calibrate, tmp_path, monkeypatch, caplog):
    line, usual, fitted = f"{calibrate(build.checkpoint())} --device cpu --bits-per-weight", calibrated.quantize, []
    llmc(f"{line} 5.2 -o {tmp_path / 'whole'}")

    def interrupted(*arguments):
        fitted.append(arguments)
        if len(fitted) in (6, 12):  # within the second layer
            raise MemoryError
        return usual(*arguments)

    monkeypatch.setattr(calibrated, "quantize", interrupted)
    for budget in (5.0, 5.2):  # the second starts anew, as its flags differ
        with pytest.raises(MemoryError):
            llmc(f"{line} {budget} -o {(out := tmp_path / 'out')}")
    assert not (out / "weights.safetensors").exists() and "Resuming" not in caplog.text
    assert "starts afresh" in caplog.text
    llmc(f"{line} 5.2 -o {out}")
    assert len(fitted) == 16 and "after layer 1 of 2" in caplog.text
    assert [path.read_bytes() for path in out.iterdir()] == [(tmp_path / "whole/weights.safetensors").read_bytes()]


@pytest.mark.soak
def test_six_more_layers_take_less_memory_than_the_weights_of_one(build, calibrate, tmp_path):
    peaks = []
    for layers in (2, 2, 8):  # the first compiles
        source = build.checkpoint(num_hidden_layers=layers)
        tracemalloc.start()
        llmc(f"{calibrate(source)} --quantization auto_cal --device cpu -o {tmp_path / str(len(peaks))}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 4 * sum(spec.size for spec in Checkpoint(str(source)).modules().all if spec.layer == 0)


def test_a_budget_is_kept_and_each_step_lowers_the_divergence(build, calibrate, tmp_path):
    source = build.checkpoint(tie_word_embeddings=True)
    windows = windows_of(source, 3, 50)
    exact, specs = log_probabilities(tiny.reference(source), windows), Checkpoint(str(source)).modules().all
    divergences = []
    for budget, line in (
        (4.2, f"convert_weight {source} --quantization auto"),
        (5.5, f"convert_weight {source} --quantization auto"),
        (5.5, f"{calibrate(source)} --device cpu"),
    ):
        llmc(f"{line} --bits-per-weight {budget} -o {tmp_path / 'out'}")
        assert budget - 0.1 < bits_per_weight(specs, StoredWeights(tmp_path / "out").format) <= budget
        ours = log_probabilities(tiny.reference(source, tmp_path / "out"), windows)
        divergences.append((exact.exp() * (exact - ours)).sum())
    assert divergences[0] > 2 * divergences[1] > 2 * divergences[2]


def test_a_block_that_moves_the_stream_more_gets_more_bits(calibrate, tmp_path):
    model = tiny.tiny_model(num_hidden_layers=6)
    for number, layer in enumerate(model.model.layers):
        layer.mlp.down_proj.weight.data *= 1 if number == 2 else 0.1
    source = foreign.save(tmp_path / "in", model.config.to_dict(), foreign.state_of(model))
    llmc(f"{calibrate(source)} --bits-per-weight 5.3 --device cpu -o {tmp_path / 'out'}")
    widths = [StoredWeights(tmp_path / "out").format.named(f"layers.{n}.down").bits for n in (1, 2, 3)]
    assert widths[0] < widths[1] > widths[2]


@pytest.mark.parametrize("case", hybrids.CASES)
def test_stages_cover_the_layers_and_each_has_attention(tmp_path, case):
    model_type, shape, _ = hybrids.CASES[case]
    with torch.device("meta"):
        tiny.tiny_model(model_type, **shape).config.save_pretrained(tmp_path)
    whole = read_config(str(tmp_path), "auto")
    cut = list(stages.stages(whole.architecture))
    assert [layer for layers in cut for layer in layers] == list(range(whole.architecture.num_layers))
    assert all(stages.stage_config(whole, layers, 2, 64).architecture.attentions for layers in cut)


def test_the_usual_budget_of_a_large_model():
    config = read_config(str(Path(__file__).parents[2] / "benchmarks/llama-3-8b"), "auto")
    specs, format = list(config.architecture.weights()), config.quantization
    assert 4.85 < bits_per_weight(specs, format) <= allocation.usual_bits_per_weight(specs) == 4.9
    assert format.named("layers.9.qkv").bits > format.named("layers.9.up").bits == format.named("embed").bits == 4


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--quantization auto --bits-per-weight 3.5", "needs 3.5"),
        ("--bits-per-weight 4 --embedding-bits 8", "too few"),
        ("--quantization q4f16_1 --bits-per-weight 5", "takes no --bits-per-weight"),
        ("--quantization auto --bits-per-weight nan", "--bits-per-weight"),
        ("--quantization auto_cal --device tpu", "unknown device"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_work(build, tmp_path, flags, words):
    refused(f"convert_weight {build.checkpoint()} {flags} -o {tmp_path / 'out'}", words)
    assert not (tmp_path / "out").exists()


def test_auto_keeps_a_quantized_checkpoint_as_it_is(tmp_path):
    source = foreign.save(tmp_path / "in", *foreign.packed(tiny.tiny_model(), "awq"))
    assert read_config(str(source), "auto") == read_config(str(source), None)
    refused(f"convert_weight {source} --bits-per-weight 4 -o {tmp_path / 'out'}", "already quantized")


@pytest.mark.parametrize("device", parity.DEVICES)
def test_the_default_matches_its_stored_weights(build, device):
    built = build("auto", device=device, shards=2)
    assert len({format.bits for format in ModelConfig.load(built.folder).quantization.matrices.values()}) > 2
    with built.executor() as executor:
        reference = tiny.reference(built.checkpoint, built.folder)
        parity.assert_as_close_as_rounding_allows(executor, reference, "float16", device == "cpu")


def test_the_default_is_announced_and_a_library_for_the_former_one_still_works(build, tmp_path, monkeypatch, capfd):
    former, present = build("q4f16_1"), build("auto", shards=2)
    monkeypatch.setenv("LLMC_HOME", str(tmp_path))
    assert prepare(present.checkpoint, model_lib=present.library).config.quantization.name == "auto"
    assert "chose --quantization auto" in capfd.readouterr().err
    config = prepare(former.checkpoint, model_lib=former.library, random_weights=True).config
    assert config.quantization.name == "q4f16_1"


def test_medusa_heads_run_beside_the_default(build, tmp_path):
    built, heads = predictable.model(build, "auto"), predictable.heads(build, "right", "q4f16_1")
    options = {"speculative_mode": "medusa", "additional_models": heads, "overrides": "spec_draft_length=5"}
    with built.executor(**options) as executor:
        run = predictable.Run(executor, [EngineRequest(0, [70], 13)])
    assert run.tokens[0] == predictable.following(70, 13) and run.stats.accepted_tokens == 10
    llmc(f"convert_weight {predictable.save_heads(tmp_path, 'right')} --quantization q8f16_1 -o {tmp_path / 'q8'}")
    flags = f"--device cpu --speculative-mode medusa --additional-models {tmp_path / 'q8'}"
    refused(f"plan {built.folder} {flags}", "only heads of 4 bits", "q4f16_1")
