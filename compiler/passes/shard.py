"""Sharding, as a change to a model that knows nothing of it."""

from llmc.abi import GROUP, STRIP_ROWS
from llmc.compiler.nn.decoder import Decoder, Layer
from llmc.compiler.nn.encoder import Encoder, EncoderLayer
from llmc.compiler.nn.medusa import Head
from llmc.metadata import PADDING, Run, Split, round_up
from llmc.weights import WeightFormat


def shard(model: Decoder, ranks: int) -> None:
    """Give each rank an equal share of the heads, MLP columns and vocabulary, padded with zeros where need be.

    One rank is no exception: it gets the same padding to whole strips.
    """
    arch = model.arch
    for table in filter(None, (model.embed, model.head)):
        table.rows = _even(arch.vocab_size, ranks, STRIP_ROWS)
    inner = _even(arch.intermediate_size, ranks, GROUP)
    for layer in model.layers:
        _shard_attention(layer, ranks)
        layer.up.rows = _joined(inner, _moved(inner, arch.intermediate_size)) if arch.gated_mlp else inner
        layer.down.columns = inner
        layer.out.summed = layer.down.summed = ranks > 1


def fit_head(head: Head, weights: WeightFormat, ranks: int) -> None:
    """Quantize a Medusa head, and share out its vocabulary as the model's is. Every rank has its small blocks whole."""
    for linear in (*head.blocks, head.projection):
        linear.bits = weights.bits
    head.projection.rows = _even(head.projection.stored_shape[0], ranks, STRIP_ROWS)


def fit_encoder(encoder: Encoder, weights: WeightFormat, ranks: int) -> None:
    """Quantize a vision encoder, and share it out as the decoder is. Every rank has the patches' matrix whole."""
    mlps = [(layer.up, layer.down) for layer in encoder.layers]
    encoder.projector.bits = weights.encoder_bits
    if encoder.projector_up:
        mlps.append((encoder.projector_up, encoder.projector))
    for up, down in mlps:
        up.bits = down.bits = weights.encoder_bits
        up.rows = down.columns = _even(up.stored_shape[0], ranks, GROUP)
        down.summed = ranks > 1
    for layer in encoder.layers:
        layer.qkv.bits = layer.out.bits = weights.encoder_bits
        queries = _shard_attention(layer, ranks)
        layer.out.summed = ranks > 1
        for norm in filter(None, (layer.query_norm, layer.key_norm)):
            norm.rows = queries


def _shard_attention(layer: Layer | EncoderLayer, ranks: int) -> Split:
    """Gives each rank's part of the queries."""
    heads, kv_heads, dim = layer.heads, layer.kv_heads, layer.arch.head_dim
    group = heads // kv_heads
    # With more ranks than KV heads, several ranks hold a copy of one and share out its queries.
    copies = min(group, max(1, ranks // kv_heads))
    layer.kv_heads, layer_group = -(-kv_heads // ranks), -(-group // copies)
    layer.heads = layer.kv_heads * layer_group

    def query_runs(rank: int) -> tuple[Run, ...]:
        first_kv = rank // copies * layer.kv_heads
        first, end = first_kv * group + rank % copies * layer_group, min(first_kv + layer.kv_heads, kv_heads) * group
        return _clipped(first * dim, layer.heads * dim, end * dim)

    width = layer.kv_heads * dim
    queries = tuple(map(query_runs, range(ranks)))
    keys = tuple(_clipped(rank // copies * width, width, kv_heads * dim) for rank in range(ranks))
    layer.qkv.rows = _joined(queries, _moved(keys, heads * dim), _moved(keys, (heads + kv_heads) * dim))

    out = layer.out
    cuts_groups = any(run.start % GROUP for runs in queries for run in runs if run.start != PADDING)
    if ranks > 1 and (out.permuted or cuts_groups):
        # A rank's heads are not whole groups of columns. So each rank sees all heads, and takes columns that are.
        out.gathers, out.inputs = ranks, sum(queries, ())
        out.columns = _even(heads * dim, ranks, GROUP)
    else:
        out.columns = queries
    return queries


def _clipped(start: int, length: int, end: int) -> tuple[Run, ...]:
    """`length` indices from `start`, those from `end` on being padding."""
    real = max(0, min(length, end - start))
    return tuple(run for run in (Run(start, real), Run(PADDING, length - real)) if run.length)


def _even(length: int, ranks: int, multiple: int) -> Split:
    share = round_up(-(-length // ranks), multiple)
    return tuple(_clipped(rank * share, share, length) for rank in range(ranks))


def _moved(split: Split, offset: int) -> Split:
    return tuple(
        tuple(run if run.start == PADDING else Run(run.start + offset, run.length) for run in runs) for runs in split
    )


def _joined(*splits: Split) -> Split:
    return tuple(sum(runs, ()) for runs in zip(*splits, strict=True))
