"""Which tiles' embeddings are on the device, each in a slot, and which tiles a step must encode first."""

import bisect
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.messages.step import PlacedTile, Tile


class TileSlots:
    """A tile stays in its slot until that is needed, so it is encoded once even if its tokens take several steps."""

    def __init__(self, size: int, *, shared: bool) -> None:
        """If `shared`, a tile also serves other places and requests that have the same pixels."""
        self.encoded = 0
        self._size, self._shared = size, shared
        self._held: OrderedDict[Hashable, tuple[int, bool]] = OrderedDict()  # (slot, Tile.last), longest unused first
        self._in_step: set[Hashable] = set()
        self._budget = 0

    def begin_step(self, budget: int) -> None:
        """It may encode `budget` tiles."""
        self._in_step.clear()
        self._budget = budget

    def reach(self, request: EngineRequest, start: int, end: int) -> int:
        """How far towards `end` this step can take the request's tokens. It may be no further than `start`."""
        used, missing = set(self._in_step), set()
        for tile in _between(request.tiles, start, end):
            used.add(key := self._key(request, tile))
            if key not in self._held:
                missing.add(key)
            if len(missing) > self._budget or len(used) > self._size:
                return max(start, tile.start)
        return end

    def place(self, request: EngineRequest, start: int, end: int) -> list[PlacedTile]:
        """Slots for the tiles among those tokens, which are within `reach` and sure to run."""
        tiles = [(tile, self._key(request, tile)) for tile in _between(request.tiles, start, end)]
        self._in_step.update(key for _, key in tiles)
        placed = []
        for tile, key in tiles:
            fresh = key not in self._held
            slot, last = (self._vacate(), False) if fresh else self._held.pop(key)
            self._held[key] = slot, last or tile.last
            self._budget -= fresh
            self.encoded += fresh
            placed.append(PlacedTile(tile, slot, fresh))
        return placed

    def _key(self, request: EngineRequest, tile: Tile) -> Hashable:
        return tile.digest if self._shared else (request.id, tile.start)

    def _vacate(self) -> int:
        if len(self._held) < self._size:
            return len(self._held)
        # The prefix cache has whole pages, so a hit on an image often ends just inside its last tile. Those go last.
        unused = (key for key in self._held if key not in self._in_step)
        return self._held.pop(min(unused, key=lambda key: self._held[key][1]))[0]


def _between(tiles: Sequence[Tile], start: int, end: int) -> Sequence[Tile]:
    first = bisect.bisect_right(tiles, start, key=lambda tile: tile.end)
    return tiles[first : bisect.bisect_left(tiles, end, key=lambda tile: tile.start)]
