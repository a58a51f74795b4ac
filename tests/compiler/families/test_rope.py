"""Every spelling of RoPE scaling, against transformers reading the same config.json."""

import numpy as np
import pytest
import transformers

from llmc.compiler.gen_config.config import gen_config
from llmc.errors import LlmcError
from tests import foreign, parity, tiny
from tests.commands import llmc, refused

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 1024}
KINDS = {"default": {}, "linear": {"factor": 4.0}, "dynamic": {"factor": 2.0}, "llama3": LLAMA3, "yarn": YARN}
ONES = [1.0] * 16
SPELLINGS = {"null": {"rope_scaling": None, "rope_theta": 500.0}}
for kind, fields in KINDS.items():
    for key in ("type", "rope_type"):
        SPELLINGS[f"{key} {kind}"] = {"rope_scaling": {key: kind, **fields}, "rope_theta": 500.0}
    SPELLINGS[f"parameters {kind}"] = {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **fields}}
for name, extra in {
    "betas": {"beta_fast": 16, "beta_slow": 2, "truncate": False},
    "mscale": {"mscale": 0.7, "mscale_all_dim": 1.0},
    "attention_factor": {"attention_factor": 1.5},
    "attn_factor": {"attn_factor": 0.88},
}.items():
    SPELLINGS[f"yarn with {name}"] = {"rope_scaling": {"type": "yarn", **YARN, **extra}}


def checkpoint(folder, model_type="llama", **keys):
    tiny.edit_json(tiny.save_checkpoint(folder, model_type) / "config.json", **{"rope_parameters": ...} | keys)
    return folder


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_frequencies_match(tmp_path, spelling, model_type):
    source = checkpoint(tmp_path / "in", model_type, **SPELLINGS[spelling])
    rope = gen_config(str(source), tmp_path / "out", "q0f32").architecture.layer(0).mixer.rope
    theirs = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(source)).rotary_emb
    np.testing.assert_allclose(rope.frequencies(), theirs.inv_freq, rtol=1e-5)
    assert rope.magnitude == pytest.approx(theirs.attention_scaling)


@pytest.mark.parametrize("device", parity.DEVICES)
@pytest.mark.parametrize("spelling", ["rope_type llama3", "type yarn"])
def test_logits_match(build, tmp_path, spelling, device):
    source = checkpoint(tmp_path / "in", **SPELLINGS[spelling])
    with foreign.built_from(build, source, "q0f32", device=device).executor() as executor:
        assert parity.largest_error(executor, tiny.reference(source)) < 1e-3


def test_phi3_takes_its_long_factors_only_with_a_long_context(tmp_path):
    factors = {"short_factor": np.linspace(1, 2, 16).tolist(), "long_factor": np.linspace(1, 30, 16).tolist()}
    scaling = {"type": "longrope", **factors}
    source = checkpoint(tmp_path / "in", "phi3", rope_scaling=scaling, original_max_position_embeddings=128)
    reference = tiny.reference(source)
    for context, length in ((None, 128), (4096, 129)):
        config = gen_config(str(source), tmp_path / "out", "q0f32", context_window_size=context)
        tiny.reference_logits(reference, [5] * length)  # transformers chooses by the length of its last input
        rope, theirs = config.architecture.layer(0).mixer.rope, reference.model.rotary_emb
        np.testing.assert_allclose(rope.frequencies(), theirs.inv_freq, rtol=1e-5)
        assert (config.context_window_size, rope.magnitude) == (context or 128, pytest.approx(theirs.attention_scaling))


@pytest.mark.parametrize(
    ("scaling", "longest"),
    [({"type": "dynamic", "factor": 2}, 4096), ({"type": "longrope", "short_factor": ONES, "long_factor": ONES}, 128)],
)
def test_an_override_cannot_outrun_the_frequencies(tmp_path, scaling, longest):
    source = checkpoint(tmp_path / "in", rope_scaling=scaling, original_max_position_embeddings=128)
    gen_config(str(source), tmp_path / "out", "q0f32")
    llmc(f"plan {tmp_path}/out --device cpu --overrides context_window_size={longest}")
    for command in ("plan", f"compile -o {tmp_path}/lib.so"):
        longer = f"--overrides context_window_size={longest + 1}"
        refused(f"{command} {tmp_path}/out --device cpu {longer}", f"up to {longest} tokens", "gen_config")


@pytest.mark.parametrize(
    ("scaling", "context", "message"),
    [
        ({"type": "spiral", "factor": 2}, None, 'rope_scaling.type = "spiral"'),
        ({"rope_type": "default", "mrope_section": [4, 6, 6]}, None, "rope_scaling.mrope_section"),
        ({"type": "linear"}, None, "no rope_scaling.factor"),
        ({"type": "dynamic", "factor": 2}, 8192, "dynamic RoPE up to 4096"),
    ],
)
def test_the_rest_is_refused_by_name(tmp_path, scaling, context, message):
    source = checkpoint(tmp_path / "in", rope_scaling=scaling)
    with pytest.raises(LlmcError, match=message):
        gen_config(str(source), tmp_path / "out", "q0f32", context_window_size=context)
