"""Ways to share an axis out among the ranks. Every rank gets as much, padded with zeros where need be."""

from typing import NamedTuple

from llmc.metadata import PADDING, Run, Split, round_up, split_length


def whole(length: int) -> Split:
    """Every rank has all of it."""
    return ((Run(0, length),),)


def even(length: int, ranks: int, multiple: int) -> Split:
    share = round_up(-(-length // ranks), multiple)
    return tuple(_clipped(rank * share, share, length) for rank in range(ranks))


def padded(split: Split, multiple: int) -> Split:
    extra = -split_length(split) % multiple
    return tuple((*runs, Run(PADDING, extra)) for runs in split) if extra else split


class HeadSplit(NamedTuple):
    heads: int  # on each rank
    kv_heads: int
    axes: dict[str, Split]  # `queries` and `keys`


def kv_head_copies(heads: int, kv_heads: int, ranks: int) -> int:
    """How many neighbouring ranks have the same KV head."""
    return min(heads // kv_heads, max(1, ranks // kv_heads))


def by_heads(heads: int, kv_heads: int, head_dim: int, ranks: int) -> HeadSplit:
    """Whole KV heads, each with its queries. If ranks outnumber them, several copy one and share out its queries."""
    group = heads // kv_heads
    copies = kv_head_copies(heads, kv_heads, ranks)
    own_kv_heads = -(-kv_heads // ranks)
    own_heads = own_kv_heads * -(-group // copies)

    def query_runs(rank: int) -> tuple[Run, ...]:
        first_kv = rank // copies * own_kv_heads
        first = first_kv * group + rank % copies * (own_heads // own_kv_heads)
        end = min(first_kv + own_kv_heads, kv_heads) * group
        return _clipped(first * head_dim, own_heads * head_dim, end * head_dim)

    width = own_kv_heads * head_dim
    keys = tuple(_clipped(rank // copies * width, width, kv_heads * head_dim) for rank in range(ranks))
    return HeadSplit(own_heads, own_kv_heads, {"queries": tuple(map(query_runs, range(ranks))), "keys": keys})


def _clipped(start: int, length: int, end: int) -> tuple[Run, ...]:
    """`length` indices from `start`, those from `end` on being padding."""
    real = max(0, min(length, end - start))
    return tuple(run for run in (Run(start, real), Run(PADDING, length - real)) if run.length)
