"""attention() against float64 softmaxes, over several steps of a paged cache."""

import numpy as np
import pytest
import tvm_ffi

from llmc.targets import cpu_archs
from tests.compiler.kernels.attention_layer import TREE, Layer, Options, Piece, Text, converse, lineage
from tests.compiler.kernels.harness import (
    THREADS,
    TOKEN_COUNTS,
    Build,
    assert_same_bits,
    builds,
    device_for,
)

OTHER_HEADS = [
    Build(arch, dtype, head_dim).parameter()
    for arch in [*cpu_archs(), "cuda"]
    for dtype, head_dim in (("float32", 32), ("float16", 80), ("bfloat16", 128), ("float16", 256))
]
OTHER_CUDA_HEADS = [case for case in OTHER_HEADS if case.values[0].arch == "cuda"]


@pytest.mark.parametrize("build", builds() + OTHER_HEADS)
def test_prefill_decode_and_mixed_batches(build: Build) -> None:
    for options in (Options(), Options(2, 2, rotated=0.25, norms=True), Options(4, 1, softcap=3, window=37)):
        layer = Layer(device_for(build), options)
        converse(layer)
        assert not layer.device.get(layer.cache)[0].view(np.uint8).any(), "another layer's cache was written"


@pytest.mark.parametrize(
    "options",
    [
        Options(9, 3, rotated=0),
        Options(7, 1, rotated=0.1),
        Options(71, 1),
        Options(16, 2, softcap=50),
        Options(window=1),
        Options(window=128),
        Options(5, 1, window=140),
    ],
    ids=str,
)
@pytest.mark.parametrize("build", builds(("float16",)))
def test_groups_and_windows(build: Build, options: Options) -> None:
    converse(Layer(device_for(build), options))


@pytest.mark.parametrize(
    "options", [Options(8, 1, sinks=True), Options(sinks=True, window=128)], ids=["full", "window"]
)
@pytest.mark.parametrize("build", builds() + OTHER_CUDA_HEADS)
def test_sinks(build: Build, options: Options) -> None:
    """A sink counts once, in prompts, in trees, and in contexts that are split, of few sequences and of many."""
    layer, texts = Layer(device_for(build), options, pages=200), [Text() for _ in range(40)]
    converse(layer)
    layer.step(Piece(texts[0], layer.random(1200)), check=False)
    for count in (1, 2, 40):
        layer.step(*(Piece(text, layer.random(1)) for text in texts[:count]))
    layer.step(Piece(texts[0], layer.random(len(TREE)), TREE))


@pytest.mark.parametrize("build", builds(("float16",)))
def test_sinks_far_from_the_scores(build: Build) -> None:
    layer = Layer(device_for(build), Options(4, 2, sinks=True))
    layer.sinks[:] = -200, 200, -30, 30
    converse(layer)


@pytest.mark.parametrize("build", builds(("float16",)))
def test_token_counts_as_one_sequence_and_as_many(build: Build) -> None:
    for tokens in TOKEN_COUNTS:
        layer = Layer(device_for(build), Options(4, 2), pages=tokens + 40)
        layer.step(Piece(Text(), layer.random(tokens)))
        texts = [Text() for _ in range(tokens)]
        layer.step(*(Piece(text, layer.random(1 + index % 3)) for index, text in enumerate(texts)), check=False)
        layer.step(*(Piece(text, layer.random(1)) for text in texts))


@pytest.mark.parametrize("window", [0, 1000])
@pytest.mark.parametrize("build", builds(("float16",)))
def test_long_context(build: Build, window: int) -> None:
    layer, text, short = Layer(device_for(build), Options(3, 1, window=window), pages=300), Text(), Text()
    layer.step(Piece(text, layer.random(4094)), check=False)
    for _ in range(3):
        layer.step(Piece(short, layer.random(1)), Piece(text, layer.random(1)))
    layer.step(Piece(text, layer.random(20)))


@pytest.mark.parametrize(
    "options",
    [Options(4, 1), Options(1, 1, window=300), Options(3, 1, rotated=0.5, norms=True, softcap=5, window=500)],
    ids=["plain", "window", "everything"],
)
@pytest.mark.parametrize("build", [case for case in builds() + OTHER_HEADS if case.marks])
def test_prompt_chunks_that_wrap_the_pipeline_behind_many_sequences(build: Build, options: Options) -> None:
    """A chunk sees more tiles of keys than there are stages, and a warp searches 32 sequences at a time for it."""
    layer, texts = Layer(device_for(build), options, pages=200), [Text() for _ in range(42)]
    for first, second in ((700, 65), (129, 300), (450, 128)):
        counts = [1] * 35 + [first] + [1] * 5 + [second]
        layer.step(*(Piece(text, layer.random(count)) for text, count in zip(texts, counts, strict=True)))


@pytest.mark.parametrize("options", [Options(2, 1, sinks=True), Options(4, 2, window=900)], ids=["full", "window"])
@pytest.mark.parametrize("build", [case for case in builds(("float16", "float32")) if case.values[0].arch == "cuda"])
def test_short_chunks_behind_a_long_context(build: Build, options: Options) -> None:
    """CUDA splits the context of a chunk that has too few tiles, and does not split that of its neighbour."""
    layer, text, short = Layer(device_for(build), options, pages=300), Text(), Text()
    layer.step(Piece(text, layer.random(3800)), check=False)
    layer.step(Piece(text, layer.random(70)))
    layer.step(Piece(short, layer.random(40)), Piece(text, layer.random(150)), Piece(Text(), layer.random(1)))
    layer.step(Piece(text, layer.random(40), [-1, *range(19), *range(20)]))


@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.parametrize("build", builds(("float16",)) + OTHER_CUDA_HEADS)
def test_sequences_of_very_different_lengths(build: Build, count: int) -> None:
    """CUDA has a kernel for few sequences and one for many. These have from one split to over 16."""
    layer, texts = Layer(device_for(build), Options(8, 2), pages=400), [Text() for _ in range(count)]
    for index, text in enumerate(texts):
        layer.step(Piece(text, layer.random(2200 // (index + 1) ** 2 + 1)), check=False)
    layer.step(*(Piece(text, layer.random(1)) for text in texts))
    layer.step(*(Piece(text, layer.random(9 if index == 0 else 2)) for index, text in enumerate(texts)))


@pytest.mark.parametrize(
    "options",
    [
        Options(8, 2),
        Options(40, 2, sinks=True),
        Options(6, 3, norms=True, window=70),
        Options(4, 4, rotated=0.25, norms=True),
        Options(8, 2, norms=True, value_norm=True, kv_source="keys", reread=True),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "build",
    [Build("cuda", "float16").parameter(), Build("cuda", "float16", 128, fp8=True).parameter(), *OTHER_CUDA_HEADS],
)
def test_many_sequences_share_out_their_pages(build: Build, options: Options) -> None:
    """Hopper cuts all pages into equal runs. Here a run has many short sequences, and a long one has many runs."""
    layer, rng = Layer(device_for(build), options, pages=900), np.random.default_rng(0)
    texts = [Text() for _ in range(70)]
    for text, length in zip(texts, [*rng.integers(1, 100, 35), 3000, 15, 16, *rng.integers(1, 300, 32)], strict=True):
        layer.step(Piece(text, layer.random(int(length))), check=False)
    layer.step(*(Piece(text, layer.random(1)) for text in texts), padding=10)
    layer.step(*(Piece(text, layer.random(int(rng.choice([1, 1, 2, 5, 16, 40])))) for text in texts))
    layer.step(*(Piece(text, layer.random(1)) for text in texts))
    layer.step(*(Piece(text, layer.random(9), TREE[:9]) for text in texts))


@pytest.mark.parametrize("window", [0, 70])
@pytest.mark.parametrize("build", builds())
def test_trees(build: Build, window: int) -> None:
    layer = Layer(device_for(build), Options(window=window))
    bushy = [int(layer.rng.integers(max(-1, token - 9), token)) for token in range(64)]
    for cached in (0, 15, 120, 250):
        texts = [Text() for _ in range(3)]
        if cached:
            layer.step(*(Piece(text, layer.random(cached)) for text in texts), check=False)
        trees = [Piece(text, layer.random(len(tree)), tree) for text, tree in zip(texts, (TREE, bushy), strict=False)]
        layer.step(trees[0], Piece(texts[2], layer.random(1)), trees[1])


@pytest.mark.parametrize("options", [Options(8, 2), Options(2, 2, rotated=0.25, norms=True, window=21)], ids=str)
@pytest.mark.parametrize("build", builds(("float16",)) + OTHER_CUDA_HEADS)
def test_a_few_tokens_of_a_sequence_that_is_alone(build: Build, options: Options) -> None:
    """On CUDA the blocks that attend write these themselves, across the edges of pages and of splits."""
    layer, text = Layer(device_for(build), options), Text()
    for count in (2, 16, 15, 13, 16, 5, 8, 16, 50, 3):
        layer.step(Piece(text, layer.random(count)))
    layer.step(Piece(text, layer.random(len(TREE)), TREE))


@pytest.mark.parametrize("build", builds(("float16",)) + [case for case in OTHER_HEADS if case.marks])
def test_moved_tokens_are_attended_to_in_their_new_places(build: Build) -> None:
    """move_tokens() has to know the layout of a page too."""
    layer, text = Layer(device_for(build), Options(window=20)), Text()
    layer.step(Piece(text, layer.random(48)), check=False)
    moves = [(int(source), 32 + index) for index, source in enumerate(layer.rng.permutation(32)[:16])]
    slots = np.int32([[text.pages[index // 16] * 16 + index % 16 for index in move] for move in moves])
    layer.device.move_tokens(layer.cache, tvm_ffi.from_dlpack(slots))
    for source, target in moves:
        text.keys[target], text.values[target] = text.keys[source], text.values[source]
    layer.step(Piece(text, layer.random(1)))


@pytest.mark.parametrize("build", builds() + OTHER_HEADS)
def test_a_reused_page_holds_no_poison(build: Build) -> None:
    layer = Layer(device_for(build), Options(), pages=24)
    poisoned, beside = Text(), Text()
    poison = layer.random(320)
    poison[::2], poison[1::2] = np.nan, np.inf
    out = layer.step(Piece(poisoned, poison), Piece(beside, layer.random(5)), check=False)
    assert np.isnan(out[:320].astype(np.float32)).all() and np.isfinite(out[320:].astype(np.float32)).all()
    layer.free = poisoned.pages
    text = Text()
    for count in (1, 1, 17, 1, 120, 1):
        layer.step(Piece(text, layer.random(count)), Piece(beside, layer.random(1)))


@pytest.mark.parametrize(
    "options", [Options(), Options(1, 1, softcap=5, window=150, sinks=True)], ids=["grouped", "window"]
)
@pytest.mark.parametrize("build", builds(gpu=False))
def test_bits_depend_on_neither_chunks_nor_batch_nor_threads(build: Build, options: Options) -> None:
    layer = Layer(device_for(build), options, pages=200)
    qkv = layer.random(420)
    whole = layer.step(Piece(Text(), qkv))
    for threads, cuts in ((1, (127, 128, 129, 419)), (16, (1, 2, 7, 300, 301, 302, 305, 384, 385)), (THREADS, (211,))):
        layer.device.open(0, threads)
        text, other = Text(), Text()
        steps = [(Piece(other, layer.random(3)), Piece(text, chunk)) for chunk in np.split(qkv, cuts)]
        assert_same_bits(np.concatenate([layer.step(*pieces, check=False)[3:] for pieces in steps]), whole)


@pytest.mark.parametrize("build", builds(gpu=False))
def test_a_path_in_a_tree_has_the_bits_of_plain_text(build: Build) -> None:
    layer = Layer(device_for(build), Options(window=200))
    prompt, qkv = layer.random(250), layer.random(len(TREE))
    text = Text()
    layer.step(Piece(text, prompt), check=False)
    tree = layer.step(Piece(text, qkv, TREE))
    for leaf in (14, 18, 19):
        path = lineage(TREE, leaf)
        plain = layer.step(Piece(Text(), np.concatenate([prompt, qkv[path]])), check=False)
        assert_same_bits(tree[path], plain[len(prompt) :])
