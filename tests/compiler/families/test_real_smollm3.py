"""SmolLM3-3B's real weights against transformers."""

import numpy as np
import pytest
import transformers

from llmc.compiler.convert.weights import convert_weight
from llmc.compiler.gen_config.config import gen_config
from llmc.offline.windows import chunks
from tests import parity, tiny
from tests.conftest import Built

MODEL = "HuggingFaceTB/SmolLM3-3B"


@pytest.mark.real
@pytest.mark.timeout(1800)
def test_real_weights_match(build, tmp_path):
    """The release is bfloat16, so q0bf16 keeps every weight. What is left is the rounding of the cache."""
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL).encode(tiny.TEXT)[:96]
    expected = tiny.reference_logits(tiny.reference(MODEL), tokens[:-1])  # its 12 GB are freed before llmc loads
    convert_weight(MODEL, tmp_path, "q0bf16")
    gen_config(MODEL, tmp_path, "q0bf16", context_window_size=512, prefill_chunk_size=64)
    with Built(None, tmp_path, build.library(tmp_path), "cpu").executor() as executor:
        spans = chunks(tokens, 0, len(tokens) - 1, executor.limits, scored=True)
        logits = np.concatenate([executor.logits([span]) for span in spans])
    (tmp_path / "weights.safetensors").unlink()
    errors = parity.token_errors(logits, expected)
    print(f"relative error of the logits: mean {errors.mean():.2g}, largest {errors.max():.2g}")
    assert errors.mean() < 0.01 and errors.max() < 0.05
    assert (logits.argmax(1) == expected.argmax(1)).mean() > 0.97
