"""`llmc eval` against the same sums in transformers, and calibration from end to end."""

import json
import random

import pytest
import torch
import transformers

from tests import parity, tiny
from tests.commands import llmc, refused


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(tiny.TEXT, encoding="utf-8-sig", newline="\r\n")
    return tmp_path / "text.txt"


def log_probabilities(model, windows):
    with torch.no_grad():
        return model(windows).logits[:, windows.shape[1] // 2 : -1].double().log_softmax(-1)


def windows_of(checkpoint, count, size):
    tokens = transformers.AutoTokenizer.from_pretrained(checkpoint).encode(tiny.TEXT)
    return torch.tensor(tokens[: count * size]).view(count, size)


def test_eval_gives_the_figures_of_transformers(build, text):
    built, exact = build("q4f32_1"), tiny.reference(build().checkpoint)
    flags = f"--text {text} --model-lib {built.library} --device cpu --windows 3 --window-size 50"
    report = json.loads(llmc(f"eval {built.folder} {flags} --reference {build().folder} --json").stdout)
    windows = windows_of(built.checkpoint, 3, 50)
    theirs, ours = (log_probabilities(m, windows) for m in (exact, tiny.reference(built.checkpoint, built.folder)))
    perplexity, reference = ((-each.gather(2, windows[:, 26:, None]).mean()).exp().item() for each in (ours, theirs))
    assert (report["tokens"], report["reference_perplexity"]) == (72, pytest.approx(reference, rel=1e-4))
    # The CPU's 8-bit activations add to the weights' rounding.
    assert report["perplexity"] == pytest.approx(perplexity, rel=0.02)
    assert report["kl"] == pytest.approx((theirs.exp() * (theirs - ours)).sum(2).mean().item(), rel=0.05)
    assert report["top1_agreement"] == pytest.approx((theirs.argmax(2) == ours.argmax(2)).numpy().mean(), abs=0.06)
    assert report["bits_per_weight"] == pytest.approx(5.04, abs=0.005)  # with float32 scales and norms
    assert f"Perplexity        {report['perplexity']:.3f}" in llmc(f"eval {built.folder} {flags}").stdout


def test_eval_refuses_too_little_text_and_too_long_a_window(build, text):
    refused(f"eval {build().folder} --text {text}", "fewer than 512 tokens", "--window-size")
    refused(f"eval {build().folder} --text {text} --window-size 5000", "context of 4096")


def test_calibrating_on_a_text_beats_the_scheme_without_data(build, tmp_path, text):
    plain, out = build(), tmp_path / "out"
    convert = f"convert_weight {plain.checkpoint} --embedding-bits 8"  # the tables are not calibrated
    llmc(f"{convert} --quantization q4f16_1 -o {tmp_path / 'blind'}")
    line = f"{convert} --quantization q4f16_cal --calibration-text {text} -o {out}"
    refused(line, "fewer than 512 tokens")
    text.write_text(" ".join(random.Random(0).choices(tiny.TEXT.split(), k=4000)))
    llmc(line)
    assert [path.name for path in out.iterdir()] == ["weights.safetensors"]
    windows = windows_of(plain.checkpoint, 3, 50)
    exact = log_probabilities(tiny.reference(plain.checkpoint), windows)
    informed, blind = (
        (exact.exp() * (exact - log_probabilities(tiny.reference(plain.checkpoint, folder), windows))).sum()
        for folder in (out, tmp_path / "blind")
    )
    assert informed < 0.8 * blind


@pytest.mark.parametrize("device", parity.DEVICES)
def test_eight_bits_match_their_stored_weights(build, device):
    built = build("q8f16_1", device=device, shards=2)
    with built.executor() as executor:
        reference = tiny.reference(built.checkpoint, built.folder)
        parity.assert_as_close_as_rounding_allows(executor, reference, "float16", device == "cpu")
