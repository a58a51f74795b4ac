"""Any number of shards, for any model."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmc.architecture import Architecture, Attention, LayerSpec, Mlp
from llmc.metadata import PADDING
from tests import parity, tiny

NINE_HEADS = {"hidden_size": 288, "num_attention_heads": 9, "num_key_value_heads": 3}
# Heads of 24 start in the middle of groups of 32.
CUT_GROUPS = {"hidden_size": 96, "num_attention_heads": 4, "num_key_value_heads": 4, "attention_bias": True}
CASES = {
    "2 KV heads on 2": (2, {}),
    "2 KV heads on 4": (4, {}),
    "2 KV heads on 8": (8, {}),
    "2 KV heads on 3, tied, with biases": (3, {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "9 heads and 3 KV heads on 2": (2, NINE_HEADS),
    "9 heads and 3 KV heads on 7": (7, NINE_HEADS),
    "heads that cut groups on 3": (3, CUT_GROUPS),
}
SLOW = ("2 KV heads on 4", "9 heads and 3 KV heads on 7")  # each rank is a process; SmolLM2 runs on 4 in any case


@pytest.mark.parametrize("case", [pytest.param(case, marks=[pytest.mark.soak] * (case in SLOW)) for case in CASES])
def test_shards_match_transformers(build, case):
    shards, shape = CASES[case]
    built = build(shards=shards, **shape)
    with built.executor() as executor:
        assert parity.largest_error(executor, tiny.reference(built.checkpoint)) < 1e-3


@pytest.mark.parametrize("device", parity.DEVICES)
@pytest.mark.parametrize("shape", [{"intermediate_size": 96}, CUT_GROUPS], ids=["MLP of 3 groups", "cut groups"])
def test_two_quantized_shards_match_one(build, device, shape):
    logits = []
    for built in build.several({"shards": 1}, {"shards": 2}, quantization="q4f32_1", device=device, **shape):
        with built.executor() as executor:
            logits.append(parity.compare(executor, tiny.reference(built.checkpoint))[0])
    errors = abs(logits[0] - logits[1]).max(axis=1)
    # The sums differ in their last bit, which on the CPU now and then rounds an 8-bit activation the other way.
    assert errors.max() < 1e-3 if device == "cuda" else errors.max() < 0.2 and errors.min() < 1e-4


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(1, 8), st.integers(1, 10), st.integers(1, 9), st.sampled_from([8, 24, 64, 80]), st.integers(1, 700))
def test_every_weight_is_used_once_and_queries_meet_their_own_keys(ranks, kv_heads, group, dim, inner):
    from llmc.compiler.nn.decoder import Decoder
    from llmc.compiler.passes.shard import shard

    heads = kv_heads * group
    spec = LayerSpec(
        mixer=Attention(heads=heads, kv_heads=kv_heads, head_dim=dim), feed_forward=Mlp(intermediate_size=inner)
    )
    model = Decoder(Architecture.of_layers([spec], vocab_size=inner, hidden_size=64))
    shard(model, ranks)
    layer, down = model.layers[0].mixer, model.layers[0].feed_forward.output

    def indices(runs):
        return [PADDING if start == PADDING else start + i for start, length in runs for i in range(length)]

    for split, length in ((layer.output.columns, heads * dim), (down.columns, inner), (model.head.rows, inner)):
        assert len({len(indices(runs)) for runs in split}) == 1
        assert sorted(i for runs in split for i in indices(runs) if i != PADDING) == list(range(length))
        assert all(run.start == PADDING or run.start % 32 == 0 for runs in split for run in runs)
    seen = []
    for runs in layer.matrices["qkv"].rows:
        stored = [i // dim for i in indices(runs)[::dim]]
        assert len(stored) == layer.heads + 2 * layer.kv_heads
        for place, head in enumerate(stored[: layer.heads]):
            if head != PADDING:
                own = layer.heads + place // (layer.heads // layer.kv_heads)
                assert (stored[own], stored[own + layer.kv_heads]) == (
                    heads + head // group,
                    heads + kv_heads + head // group,
                )
                seen.append(head)
    assert seen == list(range(heads))
