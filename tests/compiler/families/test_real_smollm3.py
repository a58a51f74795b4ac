"""SmolLM3-3B's real weights against transformers."""

import numpy as np
import pytest
import torch
import transformers

from llmc.compiler.convert.weights import convert_weight
from llmc.compiler.gen_config.config import gen_config
from llmc.offline.windows import chunks
from tests import parity, tiny
from tests.conftest import Built

MODEL = "HuggingFaceTB/SmolLM3-3B"


def float32_reference():
    """Each matrix is widened only while it is used, which halves the 12 GB."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, attn_implementation="eager")
    model.model.embed_tokens.register_forward_hook(lambda _, __, out: out.float())
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.forward = lambda x, module=module: x @ module.weight.float().T
    return model.eval()


@pytest.mark.real
@pytest.mark.timeout(1800)
def test_real_weights_match(build, tmp_path):
    """The release is bfloat16, so q0bf16 keeps every weight. What is left is the rounding of the cache."""
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL).encode(tiny.TEXT)[:96]
    expected = tiny.reference_logits(float32_reference(), tokens[:-1])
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
