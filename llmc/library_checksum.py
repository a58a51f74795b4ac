"""A library's CRC-32. It follows the ELF file's last byte, where the loader does not look."""

import zlib
from pathlib import Path

from llmc.errors import LlmcError

MARK = b"llmc crc32 "
DIGITS = 8


def _trailer(content: bytes) -> bytes:
    return MARK + f"{zlib.crc32(content):0{DIGITS}x}".encode()


def add_checksum(library: Path) -> None:
    trailer = _trailer(library.read_bytes())
    with library.open("ab") as file:
        file.write(trailer)


def check_checksum(library: Path) -> None:
    """One that has none passes, since tools such as `strip` drop it."""
    data, end = library.read_bytes(), -len(MARK) - DIGITS
    if data[end:].startswith(MARK) and data[end:] != _trailer(data[:end]):
        raise LlmcError(f"{library} is damaged: its checksum is wrong. Copy it again, or run `llmc compile`.")
