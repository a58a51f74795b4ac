"""MLC-LLM's group quantization: codes 0 to 14 around a zero of 7, eight to a word, in groups of 32."""

from dataclasses import dataclass

import numpy as np

from llmc.errors import LlmcError
from llmc.quantization.importer import Parts, unpack
from llmc.quantization.quantized import Quantized, group_count
from llmc.quantization.schemes import SCHEMES
from llmc.weight_format import WeightFormat

# Each of MLC's schemes, and ours with the same dtypes.
SAME_AS = {name: name for name in ("q0f16", "q0bf16", "q0f32", "q4f16_1", "q4bf16_1", "q4f32_1")}
SAME_AS |= {"q4f16_0": "q4f16_1", "q4bf16_0": "q4bf16_1", "q4f16_2": "q4f16_1"}


@dataclass(frozen=True)
class Mlc:
    scheme: str

    codes_name = "q_weight"
    optional = ()

    @property
    def format(self) -> WeightFormat:
        name = SAME_AS[self.scheme]
        bits, dtype, _ = SCHEMES[name]
        return WeightFormat.uniform(name, dtype, bits, embedding_bits=0 if self.scheme == "q4f16_2" else bits)

    def shapes(self, rows: int, columns: int, table: bool) -> dict[str, tuple[int, ...]]:
        groups, step = group_count(columns), -1 if self._transposed(table) else 1
        return {"q_weight": (rows, 4 * groups)[::step], "q_scale": (rows, groups)[::step]}

    def permutation(self, parts: Parts) -> None:
        return None

    def has_zeros(self, parts: Parts) -> bool:
        return False

    def read(self, parts: Parts, rows: int, columns: int, table: bool) -> Quantized:
        words, scales = parts["q_weight"].read(), parts["q_scale"].read()
        if self._transposed(table):
            words, scales = words.T, scales.T
        codes = unpack(words, 4)[:, :columns]
        if codes.max() == 15:
            raise LlmcError(f"the weights hold a code that MLC-LLM's {self.scheme} never writes. Download them again.")
        return Quantized(4, codes + np.uint8(1), scales)  # which moves the zero to our 8

    def _transposed(self, table: bool) -> bool:
        return self.scheme.endswith("_0") and not table
