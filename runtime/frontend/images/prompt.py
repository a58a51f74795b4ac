"""Puts a request's images into its prompt."""

import hashlib
import math
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from llmc.runtime.frontend.images.decoding import ImageSource
from llmc.runtime.frontend.images.tiling import Tiler
from llmc.runtime.frontend.tokenizer import Tokenizer
from llmc.runtime.messages.request import RequestError
from llmc.runtime.messages.step import Tile
from llmc.vision import Vision

MAX_IMAGES = 32
MAX_REQUEST_PIXELS = 1 << 28
TOO_MANY = "too_many_images"


class EncodedPrompt(NamedTuple):
    tokens: list[int]  # with the image token wherever a tile's embeddings go
    tiles: list[Tile]


class ImagePrompts:
    def __init__(self, vision: Vision, tokenizer: Tokenizer) -> None:
        self._tiler, self._tokenizer = Tiler(vision), tokenizer
        self._token, self._tile_tokens = vision.tiling.token, vision.encoder.tile_tokens
        self._secret = secrets.token_bytes(16)  # salts the digests, so nobody can craft a prefix-cache collision

    def encode(self, parts: list[str], sources: Sequence[object], check_fits: Callable[[int], None]) -> EncodedPrompt:
        """`parts` is from ChatPrompts.render. `check_fits` gets the fewest tokens there can be, before any decoding."""
        if len(sources) > MAX_IMAGES:
            raise _refusal(f"there are {len(sources)} images; the limit is {MAX_IMAGES}. Send fewer.", TOO_MANY)
        if (marked := sum(part.count(self._token) for part in parts[::2])) != len(sources):
            raise _refusal(f"the chat template has a placeholder for {marked} of the {len(sources)} images.")
        images = [ImageSource(source, f"messages: image {number}") for number, source in enumerate(sources, start=1)]
        if (pixels := sum(math.prod(image.size) for image in images)) > MAX_REQUEST_PIXELS:
            problem = f"the images have {pixels:,} pixels; the limit is {MAX_REQUEST_PIXELS:,}. Scale them down."
            raise _refusal(problem, TOO_MANY)
        check_fits(self._tile_tokens * sum(self._fewest_tiles(*image.size) for image in images))

        markups, tiled_images = [], []
        for image in images:
            upright = image.decode()
            markups.append(self._tiler.markup(self._tiler.grid(upright.size)))
            tiled_images.append(self._tiler.cut(upright))
        tokens = self._tokenizer.encode_with_typed(self._marked_up(parts, markups))
        positions = np.flatnonzero(np.array(tokens) == self._tokenizer.added.get(self._token)).tolist()
        if len(positions) != self._tile_tokens * sum(map(len, tiled_images)):
            raise _refusal(f"the tokenizer does not keep {self._token} whole. Run `llmc gen_config` again.")
        starts, tiles = iter(positions[:: self._tile_tokens]), []
        for tiled in tiled_images:
            for number, tile in enumerate(tiled, start=1):
                start, digest = next(starts), hashlib.sha256(self._secret + tile).digest()
                tiles.append(Tile(start, start + self._tile_tokens, digest, number == len(tiled), tile))
        return EncodedPrompt(tokens, tiles)

    def _fewest_tiles(self, width: int, height: int) -> int:
        """The EXIF orientation may not be known until the image is decoded."""
        return min(self._tiler.count(self._tiler.grid(size)) for size in ((width, height), (height, width)))

    def _marked_up(self, parts: list[str], markups: list[str]) -> list[str]:
        parts, remaining = list(parts), iter(markups)
        for index in range(0, len(parts), 2):
            first, *others = parts[index].split(self._token)
            parts[index] = first + "".join(next(remaining) + text for text in others)
        return parts


def _refusal(problem: str, code: str | None = None) -> RequestError:
    return RequestError(f"messages: {problem}", "messages", code=code)
