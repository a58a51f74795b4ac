"""The schemes that `--quantization` names."""

import difflib
from typing import Literal, NamedTuple

from llmc.errors import LlmcError
from llmc.weight_format import Bits, Dtype, WeightFormat


class Scheme(NamedTuple):
    bits: Bits
    dtype: Dtype
    calibrated: bool = False


SCHEMES = {
    "q4f16_1": Scheme(4, "float16"),
    "q4bf16_1": Scheme(4, "bfloat16"),
    "q4f32_1": Scheme(4, "float32"),
    "q4f16_cal": Scheme(4, "float16", calibrated=True),
    "q8f16_1": Scheme(8, "float16"),
    "q0f16": Scheme(0, "float16"),
    "q0bf16": Scheme(0, "bfloat16"),
    "q0f32": Scheme(0, "float32"),
}
# These give each matrix a width of its own, within a budget; see allocation.py.
AUTO, AUTO_CALIBRATED = "auto", "auto_cal"
MIXED = (AUTO, AUTO_CALIBRATED)
NAMES = (*MIXED, *SCHEMES)
CALIBRATED = (AUTO_CALIBRATED, *(name for name, scheme in SCHEMES.items() if scheme.calibrated))
# MLC-LLM's names for what differs only in layout, which llmc chooses at load.
ALIASES = {"q4f16_0": "q4f16_1", "q4bf16_0": "q4bf16_1", "q4f16_ft": "q4f16_1", "q4f16_autoawq": "q4f16_1"}


def scheme_name(typed: str) -> str:
    """The one of NAMES for what the user typed."""
    name = ALIASES.get(typed, typed)
    if name not in NAMES:
        close = difflib.get_close_matches(typed, NAMES, 1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise LlmcError(f"unknown quantization {typed!r}.{hint}\nChoose one of {', '.join(NAMES)}.")
    return name


def describes(typed: str, format: WeightFormat) -> bool:
    """Whether converting with `--quantization typed` can have given `format`, which may be an imported one."""
    if typed == format.name or (format.name in SCHEMES and ALIASES.get(typed) == format.name):
        return True
    if typed == AUTO:  # it keeps what is quantized already
        return format.name not in NAMES and format.quantizes
    if typed == "q4f16_2":  # MLC-LLM's, which only its folders have
        return (format.name, format.embedding_bits) == ("q4f16_1", 0)
    if format.name in NAMES or not format.bits:  # a q0 scheme would have dequantized what was imported
        return False
    return SCHEMES.get(ALIASES.get(typed, typed)) == (format.bits, format.dtype, False)


def checked_embedding_bits(bits: int) -> Literal[4, 8]:
    if bits not in (4, 8):
        raise LlmcError(f"--embedding-bits must be 4 or 8, not {bits}.")
    return 4 if bits == 4 else 8


def weight_format(typed: str, tied_embeddings: bool, embedding_bits: int | None = None) -> WeightFormat:
    """For one of SCHEMES."""
    name = scheme_name(typed)
    scheme = SCHEMES[name]
    table_bits = scheme.bits
    if embedding_bits is not None:
        if not scheme.bits:
            raise LlmcError(f"{name} quantizes nothing, so it takes no --embedding-bits. Leave the flag out.")
        table_bits = checked_embedding_bits(embedding_bits)
    elif scheme.bits and tied_embeddings:
        table_bits = 8  # a tied table is the head too, and is where 4 bits cost the most quality
    return WeightFormat.uniform(
        name=name, dtype=scheme.dtype, bits=scheme.bits, embedding_bits=table_bits, zeros=scheme.calibrated
    )
