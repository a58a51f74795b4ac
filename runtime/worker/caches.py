"""A rank's cache groups: KV pages, and recurrent states with their journals."""

import math
from collections.abc import Sequence

import numpy as np

from llmc.metadata import ITEM_BYTES, page_tables
from llmc.runtime.deploy.buffers import journal_shapes
from llmc.runtime.messages.step import EngineLimits
from llmc.runtime.worker.library import Arena, Library


class Caches:
    def __init__(self, library: Library, limits: EngineLimits, spare_indices: int) -> None:
        self._library, groups = library, library.metadata.cache_groups
        self._groups = list(zip(groups, page_tables(groups), strict=True))
        pools = [
            limits.pages,
            *(pool.pages for pool in limits.window_pools),
            limits.max_num_sequence + limits.snapshots,
        ]
        tensors = [((len(group.layers), pools[table], *group.shape), group.dtype) for group, table in self._groups]
        tensors += [(shape, "float32") for shape in journal_shapes(library.metadata, spare_indices)]
        nbytes = sum(math.prod(shape) * ITEM_BYTES[dtype] for shape, dtype in tensors)
        arena = Arena(library, library.allocate(nbytes, False))
        self.arguments = [arena.take(shape, dtype) for shape, dtype in tensors]  # of `step`: caches, then journals

    def keep(self, replays: bytes, moves: Sequence[bytes]) -> None:
        """Make the accepted draft tokens part of their sequences."""
        journals = iter(self.arguments[len(self._groups) :])
        for (group, table), cache in zip(self._groups, self.arguments, strict=False):
            if group.kind == "state" and replays:
                self._library.replay_states(cache, next(journals), *group.state_dims, _words(replays))
            elif group.kind != "state" and moves[table]:
                self._library.move_tokens(cache, _words(moves[table]))


def _words(records: bytes) -> np.ndarray:
    return np.frombuffer(bytearray(records), np.int32)
