"""SmolLM2-135M-Instruct in 4 bits gives the same distributions on a GPU as on the CPU."""

import contextlib

import numpy as np
import pytest

from llmc import LLM
from llmc.offline.windows import chunks, folder_tokenizer
from llmc.weights import WEIGHTS_FILE
from tests import tiny
from tests.conftest import Built

pytestmark = pytest.mark.gpu
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def converted(build):
    """It lies among the libraries, so that it travels with them to a GPU host that has no network."""
    if not ((folder := build.libraries / "smol-q4f16_1") / WEIGHTS_FILE).exists():
        from llmc.compiler.convert.weights import convert_weight
        from llmc.compiler.gen_config.config import gen_config

        gen_config(MODEL, folder, "q4f16_1")
        convert_weight(MODEL, folder, "q4f16_1")
    with contextlib.suppress(pytest.skip.Exception):  # --compile-for stops a test at its first library
        build.library(folder, "cuda")
    return folder, {"cpu": build.library(folder, arch="x86-64-v3"), "cuda": build.library(folder, "cuda")}


def read(folder, library, device, tokens, pieces):
    """The log probabilities after each token of the pieces, which are steps."""
    with Built(None, folder, library, device).executor() as executor:
        spans = [span for piece in pieces for span in chunks(tokens, *piece, executor.limits, scored=True)]
        logits = np.concatenate([executor.logits([span]) for span in spans]).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def test_logprobs_agree_with_the_cpus(build):
    folder, libraries = converted(build)
    tokens = folder_tokenizer(folder, MODEL).encode(tiny.TEXT, add_special_tokens=True)
    half, end = len(tokens) // 2, len(tokens) - 1
    # One half is read as a prompt, and the other a token at a time, which on the GPU replays a graph.
    pieces = [(0, half), *((at, at + 1) for at in range(half, end))]
    logprobs = {device: read(folder, library, device, tokens, pieces) for device, library in libraries.items()}
    divergence = (np.exp(logprobs["cuda"]) * (logprobs["cuda"] - logprobs["cpu"])).sum(1)
    in_prompt, decoding = divergence[:half].mean(), divergence[half:].mean()
    print(f"KL of the CPU from the GPU: {in_prompt:.4f} in the prompt, {decoding:.4f} decoding")
    # The CPU rounds activations to 8 bits, which is most of q8f16_1's KL of 0.004. Four-bit weights cost 0.2.
    assert max(in_prompt, decoding) < 0.01


@pytest.mark.hopper
def test_8_bit_activations_cost_little(build):
    with contextlib.suppress(pytest.skip.Exception):
        converted(build)
    library = build.library(build.libraries / "smol-q4f16_1", "cuda", activation_dtype="int8")
    folder, libraries = converted(build)
    tokens = folder_tokenizer(folder, MODEL).encode(tiny.TEXT, add_special_tokens=True)
    usual, int8 = (read(folder, one, "cuda", tokens, [(0, len(tokens) - 1)]) for one in (libraries["cuda"], library))
    divergence = (np.exp(usual) * (usual - int8)).sum(1).mean()
    print(f"KL of 8-bit activations from 16-bit ones: {divergence:.4f}")
    assert 1e-4 < divergence < 0.042 / 4  # a quarter of what q4f16_cal costs this model


def test_it_answers(build):
    folder, libraries = converted(build)
    with LLM(folder, model_lib=libraries["cuda"]) as llm:
        (output,) = llm.chat(
            [{"role": "user", "content": "What is the capital of France?"}], temperature=0, max_tokens=20
        )
    assert "Paris" in output.text
