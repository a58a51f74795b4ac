"""The layers that hold weights. They start whole and unquantized; passes/ changes that."""

from collections.abc import Iterator
from typing import Any

from tvm.relax.frontend import nn

from llmc.abi import COLUMN_TILE, STRIP_ROWS
from llmc.compiler.kernels.signatures import CONCATENATE, EMBED, HEAD_LINEAR, LINEAR, NORMALIZE, ROPE_TABLE
from llmc.compiler.kernels.sizes import LinearSize, LoraSize, int8_bytes
from llmc.compiler.nn import ops
from llmc.compiler.nn.ops import Trace
from llmc.compiler.nn.splits import whole
from llmc.metadata import Parameter, round_up, split_length
from llmc.rope import Rope
from llmc.weight_format import FLOAT, FP8
from llmc.weight_specs import WeightSpec


class Weighted(nn.Module):
    """Something with parameters, which are made only once the passes have settled its format and its shards."""

    name: str

    def describe(self, dtype: str) -> Iterator[tuple[str, Parameter]]:
        """Each parameter, with the attribute that is to hold it."""
        raise NotImplementedError


class Norm(Weighted):
    """A layer norm if it has a bias, and otherwise an RMS norm. It also holds any other stored vector."""

    def __init__(self, spec: WeightSpec, eps: float) -> None:
        self.spec, self.name, self.eps = spec, spec.name, eps
        self.rows, self.factor = whole(spec.shape[0]), 1.0  # the stored vectors are multiplied by it at load
        self.weight = self.bias = None

    def describe(self, dtype: str) -> Iterator[tuple[str, Parameter]]:
        shape, stored = (split_length(self.rows),), self.spec.shape
        for part in ("weight", "bias") if self.spec.bias else ("weight",):
            name = f"{self.name}.{part}"
            vector = Parameter(
                name=name, kind="vector", shape=shape, dtype="float32", stored_shape=stored, rows=self.rows,
                factor=self.factor,
            )  # fmt: skip
            yield part, vector

    @property
    def arguments(self) -> dict[str, Any]:
        """For a kernel that applies it."""
        return {"weight": self.weight, "bias": self.bias, "eps": self.eps}

    def forward(self, trace: Trace, x: nn.Tensor, residual: nn.Tensor | None = None) -> nn.Tensor:
        return trace.call(NORMALIZE, x.shape, x=x, norm=self.arguments, residual=residual)


class Rotary(Weighted):
    def __init__(self, name: str, rope: Rope) -> None:
        self.name, self.rope = name, rope
        self.frequencies = None

    def describe(self, dtype: str) -> Iterator[tuple[str, Parameter]]:
        values = tuple(self.rope.frequencies())
        table = Parameter(name=self.name, kind="constant", shape=(len(values),), dtype="float32", values=values)
        yield "frequencies", table

    def forward(self, trace: Trace, positions: nn.Tensor) -> nn.Tensor:
        shape = [positions.shape[0], 2, self.rope.dims // 2]
        return trace.call(
            ROPE_TABLE, shape, positions=positions, frequencies=self.frequencies, magnitude=self.rope.magnitude
        )


class Linear(Weighted):
    """A matrix, with whatever its kernel can do on the way in and out. It also serves as an embedding table.

    It may hold a matrix for each of a layer's experts. Its rows and columns are then those of one.
    """

    def __init__(self, spec: WeightSpec) -> None:
        self.spec, self.name, self.gated = spec, spec.name, spec.gated
        self.count = spec.experts or 1  # matrices
        self.last_expert = ""  # the name of the last one, if that is stored apart
        rows, columns = spec.shape
        self.rows, self.columns, self.format = whole(rows), whole(columns), FLOAT
        self.inputs = whole(columns)[0]  # where the stored inputs lie in a row of x, after any gathering
        self.gathers = 1  # ranks whose x is gathered first
        self.summed = False  # each rank computes one term of the result
        self.rest: Linear | None = None  # gives the outputs after its own, if they are stored in another format
        self.lora: dict[str, int] = {}  # its own fields of LORA, if adapters can change it
        self.takes_int8 = False  # large steps have 8-bit activations
        self.packed = self.int8_copy = self.bias = self.permutation = None

    def append_expert(self, other: "Linear") -> None:
        """`other` has the shape and the format of one of its experts."""
        self.count, self.last_expert = self.count + 1, other.name
        self.spec = self.spec._replace(experts=self.count)

    @property
    def packed_rows(self) -> int:
        return round_up(split_length(self.rows), STRIP_ROWS)

    @property
    def packed_columns(self) -> int:
        return round_up(split_length(self.columns), COLUMN_TILE)

    def describe(self, dtype: str) -> Iterator[tuple[str, Parameter]]:
        (rows, columns), count, experts = self.spec.shape, self.count, self.spec.experts
        strip_bytes = int(STRIP_ROWS * self.packed_columns * self.format.bytes_per_weight(dtype))
        matrix = Parameter(
            name=self.name, kind="matrix", shape=(count * self.packed_rows // STRIP_ROWS, strip_bytes), dtype="uint8",
            stored_shape=self.spec.shape, experts=experts, last_expert=self.last_expert,
            rows=self.rows, columns=self.columns, gated=self.gated, format=self.format,
        )  # fmt: skip
        yield "packed", matrix
        if self.takes_int8:
            shape = (int8_bytes(self.packed_rows, self.packed_columns),)
            yield "int8_copy", Parameter(name=f"{self.name}.int8_copy", kind="int8_copy", shape=shape, dtype="uint8")
        if self.spec.bias:
            bias = Parameter(
                name=f"{self.name}.bias", kind="vector", shape=(count * self.packed_rows,), dtype="float32",
                stored_shape=(rows,), experts=experts, rows=self.rows, gated=self.gated,
            )  # fmt: skip
            yield "bias", bias
        if self.format.permuted or self.gathers > 1:
            # Without a stored shape, the order is the identity and only picks this rank's columns.
            order = Parameter(
                name=f"{self.name}.permutation", kind="permutation", shape=(count * self.packed_columns,),
                dtype="int32", stored_shape=(columns,) if self.format.permuted else (), experts=experts,
                rows=self.columns, inputs=self.inputs,
            )  # fmt: skip
            yield "permutation", order

    def forward(
        self,
        trace: Trace,
        x: nn.Tensor,
        norm: Norm | None = None,
        activation: str | None = None,
        residual: nn.Tensor | None = None,
        to_float: bool = False,
        reduce: bool = True,
        **layout: bool,
    ) -> nn.Tensor:
        """residual + activation(norm(x) @ weight.T + bias). Without `reduce`, the ranks' terms are not added up.

        `layout` is LINEAR's `private_x` or `private_out`.
        """
        if trace.captured is not None:
            trace.captured[self.name] = norm(trace, x) if norm else x
        if self.gathers > 1:
            x = ops.all_gather(trace, x, self.gathers)
        to_float = to_float or residual is not None
        shape = trace.most_rows(x), self.packed_rows, self.packed_columns, x.shape[1]
        size = LinearSize(*shape, self.format.bits, to_float, self.format == FP8, self.takes_int8)
        dtype = "float32" if to_float else trace.activation_dtype
        scratch = trace.backend.linear_scratch(size, trace.dtype)
        if lora := trace.lora and self.lora and trace.lora | self.lora:
            ranks = self.lora["segments"] * self.lora["rank"]
            scratch += trace.backend.lora_scratch(LoraSize(size.tokens, size.rows, size.width, ranks), trace.dtype)
        out = trace.call(
            LINEAR,
            [x.shape[0], split_length(self.rows) // (1 + self.gated)],
            dtype,
            x=x,
            norm=norm and norm.arguments,
            permutation=self.permutation,
            weight=self.arguments,
            int8_copy=self.int8_copy,
            bias=self.bias,
            activation=activation,
            gated=self.gated,
            residual=residual,
            summed=self.summed,
            float_out=dtype == "float32" and not activation,
            lora=lora,
            scratch=scratch,
            **layout,
        )
        if self.rest:
            rest = self.rest(trace, x, norm)
            return trace.call(CONCATENATE, [x.shape[0], out.shape[1] + rest.shape[1]], dtype, x=out, y=rest)
        return ops.all_reduce(trace, out, residual) if self.summed and reduce else out

    def by_head(self, trace: Trace, x: nn.Tensor, passed: int = 0, appended: nn.Tensor | None = None) -> nn.Tensor:
        """For a matrix with a block of rows for each head. HEAD_LINEAR has the other arguments."""
        if trace.captured is not None:
            trace.captured[self.name] = x
        heads = x.shape[1] // (self.spec.shape[1] + passed)
        size = LinearSize(trace.most_rows(x), self.packed_rows, self.packed_columns, x.shape[1], self.format.bits)
        return trace.call(
            HEAD_LINEAR,
            [x.shape[0], self.packed_rows + heads * passed + (0 if appended is None else appended.shape[1])],
            trace.activation_dtype,
            x=x,
            heads=heads,
            weight=self.arguments,
            passed=passed,
            appended=appended,
            scratch=trace.backend.head_linear_scratch(size, heads),
        )

    def scores(self, trace: Trace, x: nn.Tensor, norm: Norm | None = None) -> nn.Tensor:
        """The result in float32, with the rows of all ranks."""
        out = self(trace, x, norm=norm, to_float=True)
        return ops.all_gather(trace, out, len(self.rows)) if len(self.rows) > 1 else out

    def look_up(
        self,
        trace: Trace,
        ids: nn.Tensor,
        last_tokens: nn.Tensor,
        scale: float = 1.0,
        replacements: nn.Tensor | None = None,
        residual: nn.Tensor | None = None,
    ) -> nn.Tensor:
        """residual + scale * weight[ids]"""
        vocab, width = self.spec.shape
        sharded = len(self.rows) > 1  # each rank has some of the rows, and gives zeros for the rest
        out = trace.call(
            EMBED,
            [ids.shape[0], width],
            ids=ids,
            last_tokens=last_tokens,
            table=self.arguments,
            scale=scale,
            replacements=replacements,
            vocab=vocab,
            residual=residual,
            summed=sharded,
        )
        return ops.all_reduce(trace, out) if sharded else out

    @property
    def arguments(self) -> dict[str, Any]:
        """For a kernel that reads it."""
        shape = {"rows": self.count * self.packed_rows, "columns": self.packed_columns}
        return {"data": self.packed, **shape, **self.format.arguments}
