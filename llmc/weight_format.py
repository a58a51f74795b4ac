"""The format of each matrix: what a library must know of the weights, besides their shapes."""

import fnmatch
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from llmc.abi import GROUP
from llmc.files import Frozen
from llmc.weight_specs import WeightSpec

Dtype = Literal["float32", "float16", "bfloat16"]
Bits = Literal[0, 4, 8]  # of a scheme; 0: not quantized
Element = Literal["float", "int2", "int3", "int4", "int5", "int6", "int8", "fp4", "nl4", "fp8"]
INTEGER_BITS = (2, 3, 4, 5, 6, 8)
_SMALL_GROUP = GROUP // 2


class Part(NamedTuple):
    """One of the tensors that a matrix is stored as."""

    dtype: str
    weights: Fraction  # that one of its elements stands for


class MatrixFormat(Frozen):
    """A weight is its group's scale times what its code stands for, which for an integer is code - zero.

    For `fp4`, `nl4` and `fp8`, see CODE_VALUES in quantization/quantized.py. A `float` is in the model's dtype.
    """

    element: Element = "float"
    group: int = GROUP  # neighbouring columns that share a scale
    zeros: bool = False  # one is stored beside each scale; otherwise the zero is 2 ** (bits - 1)
    permuted: bool = False  # the columns are stored in an order of their own

    @model_validator(mode="after")
    def _check(self) -> Self:
        groups = (GROUP, _SMALL_GROUP) if self.coding == "fp4" or self.is_integer else (GROUP,)
        if self.group not in groups:
            raise ValueError(f"{self.element} has groups of {' or '.join(map(str, groups))}, not of {self.group}")
        if not self.is_integer and (self.zeros or self.permuted):
            raise ValueError("a float matrix has neither zeros nor a permutation")
        return self

    @classmethod
    def of_bits(cls, bits: int, zeros: bool = False, permuted: bool = False, group: int = GROUP) -> Self:
        fields = {"element": f"int{bits}", "zeros": zeros, "permuted": permuted, "group": group}
        return cls.model_validate(fields if bits else {})

    @classmethod
    def holding(cls, formats: Iterable["MatrixFormat"]) -> "MatrixFormat":
        """The smallest format that can hold the values of all of these, with their own scales."""
        first, *others = distinct = list(dict.fromkeys(formats))
        if not others:
            return first
        if any(format.element in ("float", "fp8") for format in distinct):
            return FLOAT
        group = min(format.group for format in distinct)
        if all(format.element == "fp4" for format in distinct):
            return cls(element="fp4", group=group)
        bits = max({"fp4": 5, "nl4": 8}.get(format.element, format.bits) for format in distinct)
        return cls.of_bits(bits, any(f.zeros for f in distinct), any(f.permuted for f in distinct), group)

    @property
    def bits(self) -> int:
        """Of a code; 0 if there are none."""
        return 0 if self.element == "float" else int(self.element[-1])

    @property
    def is_integer(self) -> bool:
        return self.element.startswith("int")

    @property
    def coding(self) -> str:
        """As the kernels name it."""
        return "integer" if self.is_integer or not self.bits else self.element

    @property
    def arguments(self) -> dict[str, Any]:
        """What a kernel knows of it. The permutation is applied to the inputs."""
        return {"bits": self.bits, "zeros": self.zeros, "coding": self.coding, "group": self.group}

    def parts(self, dtype: str) -> dict[str, Part]:
        """By the last word of their names, and in the order in which a library's `pack` takes them."""
        if not self.bits:
            return {"weight": Part(dtype, Fraction(1))}
        parts = {"codes": Part("uint8", Fraction(8, self.bits)), "scales": Part(dtype, Fraction(self.group))}
        return parts | {"zeros": parts["scales"]} if self.zeros else parts

    def bytes_per_weight(self, dtype: str) -> float:
        sizes = {"uint8": 1, "float32": 4}
        return float(sum(sizes.get(part.dtype, 2) / part.weights for part in self.parts(dtype).values()))

    def stored_columns(self, columns: int) -> int:
        """Quantized rows are stored padded to a multiple of GROUP."""
        return -(-columns // GROUP) * GROUP if self.bits else columns


FLOAT, FP4, FP8, NL4 = (MatrixFormat(element=element) for element in ("float", "fp4", "fp8", "nl4"))
NVFP4 = MatrixFormat(element="fp4", group=_SMALL_GROUP)
INT4 = MatrixFormat.of_bits(4)
# Libraries of models that have no other formats than these share their kernels, and have them all.
USUAL_FORMATS = (FLOAT, *(MatrixFormat.of_bits(bits, zeros) for bits in (4, 8) for zeros in (False, True)))
# All that the kernels implement. A library is compiled for those that its model has.
KERNEL_FORMATS = (
    *(FLOAT, FP4, NVFP4, NL4, FP8),
    *(
        MatrixFormat.of_bits(bits, zeros, group=group)
        for bits in INTEGER_BITS
        for zeros in (False, True)
        for group in (GROUP, _SMALL_GROUP)
    ),
)


class WeightFormat(Frozen):
    name: str  # the scheme, such as q4f16_1
    dtype: Dtype  # of scales and unquantized matrices, and of activations on a GPU
    default: MatrixFormat
    # The exceptions, by name. `*` stands for any text; a whole name wins, and then the longest pattern.
    # With an entry NAME.fromN, the matrix NAME is stored as two, and that one has its rows from extent N on.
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
    def bits(self) -> int:
        return self.default.bits

    @property
    def quantizes(self) -> bool:
        """Whether any matrix is quantized."""
        return any(format.bits for format in (self.default, *self.matrices.values()))

    @property
    def is_usual(self) -> bool:
        """If so, its library has kernels for all the USUAL_FORMATS. If not, only for INT4 and those that it uses."""
        dense = (format for name, format in self.matrices.items() if (format, "experts" in name) != (FP4, True))
        return all(format.model_copy(update={"permuted": False}) in USUAL_FORMATS for format in (self.default, *dense))

    @property
    def embedding_bits(self) -> int:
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

    def with_embedding_bits(self, bits: int) -> Self:
        if self == self.changed():
            return self.changed(embedding_bits=bits)
        return self.with_matrices(dict.fromkeys(("embed", "head"), MatrixFormat.of_bits(bits)))

    def pieces(self, spec: WeightSpec) -> list[WeightSpec]:
        """The one or two matrices that it is stored as."""
        for cut in range(1, len(spec.rows)):
            if (rest := spec.from_extent(cut)).name in self.matrices:
                return [spec._replace(rows=spec.rows[:cut]), rest]
        return [spec]

    def named(self, name: str) -> MatrixFormat:
        if name in self.matrices:
            return self.matrices[name]
        if name.startswith("embed."):  # what makes per-layer inputs
            return self.named("embed")
        patterns = [pattern for pattern in self.matrices if "*" in pattern and fnmatch.fnmatchcase(name, pattern)]
        return self.matrices[max(patterns, key=len)] if patterns else self.default

    def of(self, spec: WeightSpec) -> MatrixFormat:
        return self.named(spec.name) if spec.is_matrix and spec.quantizable else FLOAT
