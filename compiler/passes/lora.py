"""LoRA: gives each dense matrix of a layer its place in an adapter's slot. It follows sharding."""

from llmc.abi import COLUMN_TILE, LORA_LINE, LORA_RANKS, LORA_ROWS, MAX_LORA_RANK, MAX_LORA_SEGMENTS
from llmc.compiler.nn.block import Block
from llmc.compiler.nn.layers import Linear
from llmc.errors import LlmcError
from llmc.metadata import ITEM_BYTES, PADDING, LoraLayout, LoraMatrix, Run, Split, round_up, split_length


def add_lora(model: Block, most_rank: int, dtype: str) -> LoraLayout:
    if most_rank > MAX_LORA_RANK:
        raise LlmcError(f"max_lora_rank is {most_rank}, and the limit is {MAX_LORA_RANK}. Merge the adapter instead.")
    linears = [one for block in model.blocks() for one in block.matrices.values() if one.spec.dense]
    rank, places, line = round_up(most_rank, LORA_RANKS), list[LoraMatrix](), 0
    for linear in linears:
        inputs, segments = _inputs(linear), min(len(linear.spec.rows), MAX_LORA_SEGMENTS)
        weights = rank * (segments * round_up(split_length(inputs), COLUMN_TILE) + linear.packed_rows)
        lines = -(-(weights * ITEM_BYTES[dtype] + linear.packed_rows // LORA_ROWS) // LORA_LINE)
        places.append(LoraMatrix(name=linear.name, line=line, lines=lines, segments=segments, inputs=inputs))
        line += lines
    for linear, place, next_lines in zip(linears, places, [*(place.lines for place in places[1:]), 0], strict=True):
        linear.lora = {"line": place.line, "next_lines": next_lines, "rank": rank, "segments": place.segments}
    return LoraLayout(rank=rank, matrices=tuple(places))


def _inputs(linear: Linear) -> Split:
    """Where every rank has gathered all the inputs, the first computes the whole term."""
    if linear.gathers == 1:
        return linear.columns
    nothing = (Run(PADDING, split_length((linear.inputs,))),)
    return (linear.inputs, *[nothing] * (linear.gathers - 1))
