"""attention() with heads of 512, latent heads, shared keys and values, and an FP8 cache."""

import dataclasses

import numpy as np
import pytest
import tvm_ffi

from llmc.compiler.kernels.sizes import HeadShape
from llmc.errors import LlmcError
from llmc.targets import cpu_archs
from tests.compiler.kernels.attention_layer import E4M3, TREE, Layer, Options, Piece, Text, converse
from tests.compiler.kernels.harness import Build, assert_same_bits, builds, device_for

USUAL = [("float16", 512, 0, False), ("float16", 576, 512, False), ("float16", 128, 0, True)]
RARE = [
    ("bfloat16", 576, 512, True),
    ("bfloat16", 256, 0, True),
    ("float16", 512, 0, True),
    ("float32", 80, 0, True),
    ("float32", 512, 0, False),
    ("float32", 576, 512, False),
    ("float16", 56, 40, False),
    ("float16", 544, 512, True),
]


def cases(arch):
    """`make test` has the usual shapes for this host's best instruction set, and `make soak` has the rest."""
    for shape in USUAL + RARE:
        build, quick = (
            Build(arch, *shape[:2], latent_dim=shape[2], fp8=shape[3]),
            arch == cpu_archs()[0] and shape in USUAL,
        )
        marks = [pytest.mark.gpu] if arch == "cuda" else [] if quick else [pytest.mark.soak]
        yield pytest.param(build, id=build.name, marks=marks)


SHAPES = [case for arch in [*cpu_archs(), "cuda"] for case in cases(arch)]
GEMMA = Options(8, 2, norms=True, value_norm=True, kv_source="keys", reread=True)


def layer_for(build, options, pages=64):
    if build.latent_dim:
        options = dataclasses.replace(options, value_norm=False, reread=False)
    return Layer(device_for(build), options, pages)


@pytest.mark.parametrize("build", SHAPES)
def test_prefill_decode_and_mixed_batches(build):
    for options in (GEMMA, Options(3, 1), Options(2, 2, rotated=0.25, norms=True, window=37, softcap=5, sinks=True)):
        layer = layer_for(build, options)
        converse(layer)
        assert not layer.device.get(layer.cache)[0].view(np.uint8).any(), "another layer's cache was written"


@pytest.mark.parametrize(
    "options",
    [GEMMA, Options(value_norm=True, reread=True, window=20), Options(rotated=0.25, norms=True, value_norm=True)],
    ids=["keys", "window", "projected"],
)
@pytest.mark.parametrize("build", [*builds(("float16",)), Build("cuda", "float16", 256).parameter()])
def test_shared_keys_and_normed_values_in_usual_heads(build, options):
    converse(layer_for(build, options))


@pytest.mark.parametrize("heads", [20, 128])
@pytest.mark.parametrize("build", [case for case in SHAPES if case.values[0].latent_dim])
def test_many_heads_share_a_latent(build, heads):
    layer, texts = layer_for(build, Options(heads, 1, norms=True)), [Text(), Text()]
    layer.step(Piece(texts[0], layer.random(140)), check=False)
    for counts in ((1, 1), (1, 7), (3, 1), (1, 0), (2, 0)):
        layer.step(*(Piece(text, layer.random(count)) for text, count in zip(texts, counts, strict=True) if count))


@pytest.mark.parametrize("build", SHAPES)
def test_long_and_short_contexts_trees_and_moves(build):
    layer, texts = layer_for(build, Options(4, 1, norms=True), pages=200), [Text() for _ in range(70)]
    text = texts[0]
    layer.step(Piece(text, layer.random(1200)), check=False)
    layer.step(Piece(text, layer.random(45)))
    for count in (1, 3, 70):
        layer.step(*(Piece(each, layer.random(1)) for each in texts[:count]))
    moves = [(3 + 5 * index, 1230 + index) for index in range(16)]
    slots = np.int32([[text.pages[index // 16] * 16 + index % 16 for index in move] for move in moves])
    layer.device.move_tokens(layer.cache, tvm_ffi.from_dlpack(slots))
    for source, target in moves:
        text.keys[target], text.values[target] = text.keys[source], text.values[source]
    layer.step(Piece(text, layer.random(len(TREE)), TREE), Piece(texts[1], layer.random(9), TREE[:9]))


@pytest.mark.parametrize("build", SHAPES)
def test_a_reused_page_holds_no_poison(build):
    layer, poisoned, text = layer_for(build, Options(), pages=8), Text(), Text()
    poison = layer.random(128)
    poison[::2], poison[1::2] = np.nan, np.inf
    layer.step(Piece(poisoned, poison), check=False)
    layer.free = poisoned.pages
    for count in (1, 17, 1, 50):
        layer.step(Piece(text, layer.random(count)))


@pytest.mark.parametrize("build", [case for case in SHAPES if case.values[0].fp8 and not case.values[0].latent_dim])
def test_fp8_keeps_every_code_and_rounds_to_the_nearest(build):
    """With a window of 1, the result is the token's own value. These are every E4M3 float, every tie, and more."""
    layer = layer_for(build, Options(1, 1, window=1))
    codes = np.arange(127, dtype=np.uint8).view(E4M3).astype(np.float64)
    ties = (codes[1:] + codes[:-1]) / 2
    sizes = np.concatenate([codes, ties, ties * 1.01, ties * 0.99, [1e-6, 470, 60000, np.inf]])
    qkv = layer.random(80)
    qkv[:, 0], qkv[:, 2] = 0, np.resize(np.concatenate([sizes, -sizes]), (80, build.head_dim))
    expected = np.clip(qkv[:, 2].astype(np.float32), -448, 448).astype(E4M3).astype(np.float32)
    for tokens in (80, 16):  # a prompt, and as few as decoding has
        out = layer.step(Piece(Text(), qkv[:tokens]), check=False)
        np.testing.assert_allclose(out[:, 0].astype(np.float32), expected[:tokens], rtol=1e-6)


@pytest.mark.parametrize("build", [case for case in SHAPES if case.values[0].arch != "cuda"])
def test_bits_depend_on_neither_chunks_nor_batch(build):
    layer = layer_for(build, GEMMA)
    qkv, text, other = layer.random(270), Text(), Text()
    whole = layer.step(Piece(Text(), qkv), check=False)
    steps = [(Piece(other, layer.random(3)), Piece(text, chunk)) for chunk in np.split(qkv, (1, 7, 128, 129, 260, 269))]
    assert_same_bits(np.concatenate([layer.step(*pieces, check=False)[3:] for pieces in steps]), whole)


@pytest.mark.parametrize(("head_dim", "latent_dim"), [(264, 0), (384, 0), (576, 0), (640, 512), (320, 256), (64, 36)])
def test_other_head_sizes_are_refused(head_dim, latent_dim):
    with pytest.raises(LlmcError, match=f"no attention for keys of {head_dim} dimensions"):
        HeadShape(head_dim, latent_dim=latent_dim).check()
