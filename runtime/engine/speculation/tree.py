"""Turns levels of candidates into trees of draft tokens, the likeliest draft token first."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from llmc.runtime.engine.speculation.proposer import Level


class Node(NamedTuple):
    chance: float  # that it and all its ancestors are right
    tree: int
    depth: int
    rank: int  # among the candidates of its level
    parent: int  # counts its tree's nodes from 1; 0 is the text's last token


def likeliest(chances: Callable[[int, int], Sequence[float]], sizes: Sequence[int], least: float) -> Iterator[Node]:
    """The nodes of all trees together, each after its parent, down to a chance of `least`.

    `chances(tree, depth)` gives the chance of each candidate of a level, if its parent is right. Tree t gets up to
    sizes[t] nodes.
    """
    frontier: list[tuple[float, int, int, int, int]] = []
    grown = [0] * len(sizes)

    def branch(chance: float, tree: int, depth: int) -> None:
        if grown[tree] < sizes[tree]:
            for rank, share in enumerate(chances(tree, depth)):
                if chance * share >= least:
                    heapq.heappush(frontier, (-chance * share, tree, depth, rank, grown[tree]))

    for tree in range(len(sizes)):
        branch(1.0, tree, 0)
    while frontier:
        negated, tree, depth, rank, parent = heapq.heappop(frontier)
        if grown[tree] < sizes[tree]:
            grown[tree] += 1
            yield Node(-negated, tree, depth, rank, parent)
            branch(-negated, tree, depth + 1)


def draft_tokens(nodes: Iterable[Node], tree: int, levels: Sequence[Level]) -> list[tuple[int, int]]:
    """One tree's (token, parent), in the order of `nodes`."""
    return [(levels[node.depth][node.rank].token, node.parent) for node in nodes if node.tree == tree]
