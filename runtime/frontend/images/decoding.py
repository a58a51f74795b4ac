"""An image as it was sent, to upright RGB. What can be refused from its size or header is refused before decoding."""

import base64
import binascii
import contextlib
import io
import struct
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from llmc.runtime.messages.request import RequestError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_BYTES = 20 << 20
MAX_PIXELS = 1 << 26  # a 50-megapixel photograph fits
MAX_SIDE = 1 << 15  # a resampling filter's table grows with it
HOW_TO_SEND = 'Send its bytes in the URL, as "data:image/png;base64,...".'

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageSource:
    """An image of which only the header has been read. A string is a data URL, and never names a file or a host."""

    def __init__(self, source: object, name: str) -> None:
        self._name = name
        self._source = source if isinstance(source, Image.Image) else self._read(source)
        with self._as_request_errors():
            self.size = width, height = self._open().size
        if not width * height:
            raise self._refusal("has no pixels.")
        if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
            raise self._too_many_pixels(f"is {width} by {height} pixels")

    def decode(self) -> Image.Image:
        """An image that the caller gave is left as it is."""
        with self._as_request_errors():
            image = self._open()
            image.load()
            transpose, image = _orientation(image), _as_rgb(image)
            if transpose is not None:
                image = image.transpose(transpose)
                image.info = {}  # or it would be turned again, if it were handed back
            return image

    def _open(self) -> Image.Image:
        """Reopened each time: an open image can take far more memory than its file, as PNG comments do."""
        source = self._source
        return source if isinstance(source, Image.Image) else Image.open(io.BytesIO(source), formats=FORMATS)

    def _read(self, source: object) -> bytes:
        data = self._read_file(source) if isinstance(source, Path) else self._read_url(source)
        if len(data) > MAX_BYTES:
            raise self._too_many_bytes()
        return _without_compressed_metadata(data) if data.startswith(_PNG_SIGNATURE) else data

    def _read_url(self, url: object) -> bytes:
        if not isinstance(url, str):
            raise self._refusal(f"has no URL. {HOW_TO_SEND}")
        if url[:5].lower() != "data:":
            raise self._refusal(f"is not a data: URL, and llmc fetches no URL and opens no path for one. {HOW_TO_SEND}")
        header, _, payload = url.partition(",")
        if not header.lower().endswith(";base64"):
            raise self._refusal(f"is not in base64. {HOW_TO_SEND}")
        if len(payload) > 2 * MAX_BYTES:
            raise self._too_many_bytes()
        # Encoders differ in line breaks, alphabet and padding.
        payload = "".join(urllib.parse.unquote(payload).split()).rstrip("=")
        try:
            return base64.b64decode(payload + "=" * (-len(payload) % 4), b"-_", validate=True)
        except (binascii.Error, ValueError):
            raise self._refusal(f"is not valid base64. {HOW_TO_SEND}") from None

    def _read_file(self, path: Path) -> bytes:
        try:
            with path.expanduser().open("rb") as file:
                return file.read(MAX_BYTES + 1)
        except (OSError, ValueError, RuntimeError) as error:
            raise self._refusal(f"cannot be read from {path}: {getattr(error, 'strerror', error)}.") from None

    @contextlib.contextmanager
    def _as_request_errors(self) -> Iterator[None]:
        try:
            yield
        except Image.UnidentifiedImageError:
            raise self._refusal("is not a PNG, JPEG, WebP or GIF file. Save it as one of those.") from None
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise self._too_many_pixels("has too many pixels") from None
        except Exception as error:  # Pillow's readers report a bad file with any of a dozen types
            raise self._refusal(f"is damaged or cut short ({str(error)[:100]}). Save it again.") from None

    def _too_many_bytes(self) -> RequestError:
        return self._refusal(f"is over the limit of {MAX_BYTES >> 20} MiB. Scale it down, or save it as JPEG.")

    def _too_many_pixels(self, problem: str) -> RequestError:
        return self._refusal(f"{problem}; the limit is {MAX_PIXELS:,} in all, and {MAX_SIDE:,} a side. Scale it down.")

    def _refusal(self, problem: str) -> RequestError:
        return RequestError(f"{self._name} {problem}", "messages", code="invalid_image")


def _without_compressed_metadata(png: bytes) -> bytes:
    """Editors leave megabytes of history or colour profile in a PNG, and Pillow refuses one that unpacks past 1 MiB."""
    kept, start, at = [], 0, len(_PNG_SIGNATURE)
    while at + 12 <= len(png):
        size, kind = struct.unpack_from(">I4s", png, at)
        end = at + 12 + size
        if kind in (b"iCCP", b"zTXt", b"iTXt"):
            keyword, _, rest = png[at + 8 : at + 8 + min(size, 81)].partition(b"\0")
            compressed = kind != b"iTXt" or rest[:1] == b"\1"
            if compressed and keyword != b"Raw profile type exif":  # which holds the orientation
                kept.append(png[start:at])
                start = end
        at = end
    return b"".join([*kept, png[start:]])


def _orientation(image: Image.Image) -> Image.Transpose | None:
    with contextlib.suppress(Exception):  # viewers show an image whose EXIF is damaged, as it is stored
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _as_rgb(image: Image.Image) -> Image.Image:
    """What is transparent becomes white."""
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip and not scale
        levels = np.asarray(image)
        narrow = image.mode == "I" and levels.max() < 256  # a caller's array of integers, whose depth is not stated
        grey = (levels.clip(0, 65535) >> (0 if narrow else 8)).astype(np.uint8)
        if isinstance(clear := image.info.get("transparency"), int):
            grey[levels == clear] = 255
        image = Image.fromarray(grey)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white
