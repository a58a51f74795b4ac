"""Cuts an image into the encoder's tiles, to the pixel as the reference processors do, and marks them up as text."""

import math
from typing import NamedTuple

from PIL import Image

from llmc.vision import Vision

Size = tuple[int, int]  # width, height


class Grid(NamedTuple):
    columns: int
    rows: int


NO_GRID = Grid(0, 0)


class Tiler:
    def __init__(self, vision: Vision) -> None:
        self._tiling, self._side = vision.tiling, vision.encoder.tile_size
        self._placeholders = vision.tiling.token * vision.encoder.tile_tokens
        least, most = vision.tiling.min_tiles, vision.tiling.max_tiles
        grids = (Grid(columns, rows) for columns in range(1, most + 1) for rows in range(1, most // columns + 1))
        self._grids = sorted((grid for grid in grids if math.prod(grid) >= least), key=math.prod)

    def grid(self, size: Size) -> Grid:
        if self._tiling.max_tiles == 1:
            return NO_GRID
        grid = self._closest(size) if self._tiling.grid == "closest_ratio" else self._covering(self._scaled(size))
        return NO_GRID if grid == (1, 1) else grid

    def count(self, grid: Grid) -> int:
        return math.prod(grid) + self._has_overview(grid)

    def cut(self, image: Image.Image) -> list[bytes]:
        """An RGB image's tiles, row by row and then the overview, each as uint8 [side, side, 3]."""
        side, resample, grid = self._side, self._tiling.resample, self.grid(image.size)
        rescales = self._tiling.grid == "longest_edge"  # then each step works on the result of the one before
        if rescales:
            image = image.resize(self._scaled(image.size), resample)
        tiles = []
        if grid != NO_GRID:
            canvas = image.resize((grid.columns * side, grid.rows * side), resample)
            corners = [(column * side, row * side) for row in range(grid.rows) for column in range(grid.columns)]
            tiles = [canvas.crop((left, top, left + side, top + side)) for left, top in corners]
            image = canvas if rescales else image
        if self._has_overview(grid):
            tiles.append(image.resize((side, side), resample))
        return [tile.tobytes() for tile in tiles]

    def markup(self, grid: Grid) -> str:
        tiling, pieces = self._tiling, []
        for row in range(1, grid.rows + 1):
            for column in range(1, grid.columns + 1):
                pieces += [
                    tiling.before_tile.replace("{row}", str(row)).replace("{column}", str(column)),
                    self._placeholders,
                ]
            pieces.append(tiling.after_row)
        if grid != NO_GRID:
            pieces.append(tiling.after_grid)
        if self._has_overview(grid):
            pieces += [tiling.before_overview, self._placeholders]
        return tiling.opening + "".join(pieces) + tiling.closing

    def _has_overview(self, grid: Grid) -> bool:
        return self._tiling.overview or grid == NO_GRID

    def _closest(self, size: Size) -> Grid:
        """Of the grids that are equally close in shape, the largest that the image would more than half fill."""
        width, height = size
        errors = {grid: abs(width / height - grid.columns / grid.rows) for grid in self._grids}
        least = min(errors.values())
        first, *others = (grid for grid, error in errors.items() if error == least)
        return [first, *(grid for grid in others if 2 * width * height > math.prod(grid) * self._side**2)][-1]

    def _scaled(self, size: Size) -> Size:
        longest = self._tiling.longest_edge
        other = _shorter_side(size, longest)
        other = max(1, other + other % 2)
        return (longest, other) if size[0] >= size[1] else (other, longest)

    def _covering(self, size: Size) -> Grid:
        along = math.ceil(max(size) / self._side)
        across = max(1, math.ceil(_shorter_side(size, along * self._side) / self._side))
        return Grid(along, across) if size[0] >= size[1] else Grid(across, along)


def _shorter_side(size: Size, longer: int) -> int:
    """In the reference's order of operations: the rounding can decide the grid."""
    ratio = size[0] / size[1]
    return int(longer / ratio if size[0] >= size[1] else longer * ratio)
