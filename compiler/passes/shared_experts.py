"""Makes a shared expert that is like the routed ones into one more of them, which every token chooses.

That saves a decode step two launches in each layer. It follows quantization, as the formats must be the same too.
"""

from llmc.abi import MAX_EXPERTS, MAX_TOP_K
from llmc.compiler.nn.block import Block
from llmc.compiler.nn.experts import Experts

_MATRICES = ("up", "down")


def fuse_shared_experts(model: Block) -> None:
    for block in model.blocks():
        if isinstance(block, Experts) and _is_like_the_others(block):
            for kind in _MATRICES:
                block.matrices[f"experts.{kind}"].append_expert(block.matrices.pop(f"shared.{kind}"))


def _is_like_the_others(block: Experts) -> bool:
    spec = block.spec
    if spec.shared != spec.expert or spec.expert.bias or spec.limit or spec.own_norms:
        return False
    formats = [
        (block.matrices[f"experts.{kind}"].format, block.matrices[f"shared.{kind}"].format) for kind in _MATRICES
    ]
    has_room = spec.count < MAX_EXPERTS and spec.top_k < MAX_TOP_K
    return has_room and all(routed == shared and not shared.permuted for routed, shared in formats)
