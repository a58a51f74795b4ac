"""The format of each matrix: what a library must know of the weights, besides their shapes."""

import fnmatch
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from llmc.abi import GROUP
from llmc.files import Frozen
from llmc.weight_specs import WeightSpec

Dtype = Literal["float32", "float16", "bfloat16"]
Bits = Literal[0, 4, 8]  # 0: not quantized
_BITS: dict[str, Bits] = {"float": 0, "int4": 4, "int8": 8, "fp4": 4}


class Part(NamedTuple):
    """One of the tensors that a matrix is stored as."""

    dtype: str
    weights: int  # that one of its elements stands for


class MatrixFormat(Frozen):
    """A weight is (code - zero) * scale; for the element `float`, a value in the model's dtype; and for `fp4`, the
    E2M1 float that its code stands for, times the scale."""

    element: Literal["float", "int4", "int8", "fp4"] = "float"
    group: int = GROUP  # neighbouring columns that share a scale
    zeros: bool = False  # one is stored beside each scale; otherwise the zero is 2 ** (bits - 1)
    permuted: bool = False  # the columns are stored in an order of their own

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.group != GROUP:
            raise ValueError(f"the kernels implement groups of {GROUP}, not of {self.group}")
        if self.element in ("float", "fp4") and (self.zeros or self.permuted):
            raise ValueError("a float matrix has neither zeros nor a permutation")
        return self

    @classmethod
    def of_bits(cls, bits: int, zeros: bool = False, permuted: bool = False) -> Self:
        return cls.model_validate({"element": f"int{bits}", "zeros": zeros, "permuted": permuted} if bits else {})

    @property
    def bits(self) -> Bits:
        return _BITS[self.element]

    def parts(self, dtype: str) -> dict[str, Part]:
        """By the last word of their names, and in the order in which a library's `pack` takes them."""
        if not self.bits:
            return {"weight": Part(dtype, 1)}
        parts = {"codes": Part("uint8", 8 // self.bits), "scales": Part(dtype, self.group)}
        return parts | {"zeros": parts["scales"]} if self.zeros else parts

    def stored_columns(self, columns: int) -> int:
        """A last group that is not whole is stored padded."""
        return -(-columns // self.group) * self.group if self.bits else columns


FLOAT, FP4 = MatrixFormat(), MatrixFormat(element="fp4")


class WeightFormat(Frozen):
    name: str  # the scheme, such as q4f16_1
    dtype: Dtype  # of scales and unquantized matrices, and of activations on a GPU
    default: MatrixFormat
    # The exceptions, by name. `*` stands for any text; a whole name wins, and then the longest pattern.
    matrices: dict[str, MatrixFormat] = Field(default_factory=dict)

    @classmethod
    def uniform(
        cls, name: str, dtype: Dtype, bits: int, embedding_bits: int, zeros: bool = False, permuted: bool = False
    ) -> Self:
        """All layers alike, as every scheme has them. `zeros` and `permuted` are of the layers' matrices."""
        default, table = MatrixFormat.of_bits(bits, zeros, permuted), MatrixFormat.of_bits(embedding_bits)
        exceptions = {
            "embed": table,
            "head": table,
            "layers.*.down": MatrixFormat.of_bits(bits, zeros),  # its order is folded into the rows of `up`
            "vision.*": MatrixFormat.of_bits(8 if bits else 0),  # bound by arithmetic, so 4 bits would gain no time
        }
        matrices = {pattern: format for pattern, format in exceptions.items() if format != default}
        return cls(name=name, dtype=dtype, default=default, matrices=matrices)

    @property
    def bits(self) -> Bits:
        return self.default.bits

    @property
    def quantizes(self) -> bool:
        """Whether any matrix is quantized."""
        return any(format.bits for format in (self.default, *self.matrices.values()))

    @property
    def embedding_bits(self) -> Bits:
        return self.named("embed").bits

    @property
    def outline(self) -> dict[str, Any]:
        """The arguments of `uniform` that come nearest to it."""
        sizes = {"name": self.name, "dtype": self.dtype, "bits": self.bits, "embedding_bits": self.embedding_bits}
        return sizes | {"zeros": self.default.zeros, "permuted": self.default.permuted}

    def changed(self, **arguments: Any) -> Self:
        """The uniform format with this one's outline, but for these arguments."""
        return self.uniform(**self.outline | arguments)

    def with_matrices(self, matrices: Mapping[str, MatrixFormat]) -> Self:
        """With further exceptions."""
        return self.model_copy(update={"matrices": {**self.matrices, **matrices}})

    def named(self, name: str) -> MatrixFormat:
        if name in self.matrices:
            return self.matrices[name]
        if name.startswith("embed."):  # what makes per-layer inputs
            return self.named("embed")
        patterns = [pattern for pattern in self.matrices if "*" in pattern and fnmatch.fnmatchcase(name, pattern)]
        return self.matrices[max(patterns, key=len)] if patterns else self.default

    def of(self, spec: WeightSpec) -> MatrixFormat:
        return self.named(spec.name) if spec.is_matrix and spec.quantizable else FLOAT
