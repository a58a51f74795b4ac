"""Puts a request's images into its prompt."""

import hashlib
import math
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from llmc.runtime.frontend.images.decoding import Opened
from llmc.runtime.frontend.images.tiling import Tiler
from llmc.runtime.frontend.tokenizer import Tokenizer
from llmc.runtime.messages.request import RequestError
from llmc.runtime.messages.step import Tile
from llmc.vision import Vision

MAX_IMAGES = 32
MAX_REQUEST_PIXELS = 1 << 28
TOO_MANY = "too_many_images"


class Illustrated(NamedTuple):
    tokens: list[int]  # with the image token wherever a tile's embeddings go
    tiles: list[Tile]


class ImagePrompts:
    def __init__(self, vision: Vision, tokenizer: Tokenizer) -> None:
        self._tiler, self._tokenizer = Tiler(vision), tokenizer
        self._token, self._tile_tokens = vision.tiling.token, vision.encoder.tile_tokens
        self._secret = secrets.token_bytes(16)  # or an image could be made whose first ids are another's

    def encode(self, parts: list[str], sources: Sequence[object], check_fits: Callable[[int], None]) -> Illustrated:
        """`parts` is from ChatPrompts.render. `check_fits` gets the fewest tokens there can be, before any decoding."""
        if len(sources) > MAX_IMAGES:
            raise _refusal(f"there are {len(sources)} images; the limit is {MAX_IMAGES}. Send fewer.", TOO_MANY)
        if (marked := sum(part.count(self._token) for part in parts[::2])) != len(sources):
            raise _refusal(f"the chat template has left room for {marked} of the {len(sources)} images.")
        opened = [Opened(source, f"messages: image {number}") for number, source in enumerate(sources, start=1)]
        if (pixels := sum(math.prod(image.size) for image in opened)) > MAX_REQUEST_PIXELS:
            fault = f"the images have {pixels:,} pixels; the limit is {MAX_REQUEST_PIXELS:,}. Scale them down."
            raise _refusal(fault, TOO_MANY)
        check_fits(self._tile_tokens * sum(self._fewest_tiles(*image.size) for image in opened))

        markups, cuts = [], []
        for image in opened:
            upright = image.decode()
            markups.append(self._tiler.markup(self._tiler.grid(upright.size)))
            cuts.append(self._tiler.cut(upright))
        tokens = self._tokenizer.encode_with_typed(self._marked_up(parts, markups))
        places = np.flatnonzero(np.array(tokens) == self._tokenizer.added.get(self._token)).tolist()
        if len(places) != self._tile_tokens * sum(map(len, cuts)):
            raise _refusal(f"the tokenizer does not keep {self._token} whole. Run `llmc gen_config` again.")
        starts, tiles = iter(places[:: self._tile_tokens]), []
        for cut in cuts:
            for number, tile in enumerate(cut, start=1):
                start, digest = next(starts), hashlib.sha256(self._secret + tile).digest()
                tiles.append(Tile(start, start + self._tile_tokens, digest, number == len(cut), tile))
        return Illustrated(tokens, tiles)

    def _fewest_tiles(self, width: int, height: int) -> int:
        """Which way up it is may not be known until it is decoded."""
        return min(self._tiler.count(self._tiler.grid(size)) for size in ((width, height), (height, width)))

    def _marked_up(self, parts: list[str], markups: list[str]) -> list[str]:
        parts, remaining = list(parts), iter(markups)
        for index in range(0, len(parts), 2):
            first, *others = parts[index].split(self._token)
            parts[index] = first + "".join(next(remaining) + text for text in others)
        return parts


def _refusal(fault: str, code: str | None = None) -> RequestError:
    return RequestError(f"messages: {fault}", "messages", code=code)
