"""Writes the C++ side of llmc/abi.py and signatures.py.

`abi.h` has the constants, the records, and a struct and a declaration for each hand-written operation. `exports.inc`
has the function that unpacks the VM's tensors into that struct, and is part of common/exports.cc.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

from llmc import abi
from llmc.compiler.kernels.arguments import Choice, Derived, In, InOut, Op, Out, Scratch, Struct
from llmc.compiler.kernels.signatures import HAND_WRITTEN, OPTIONAL
from llmc.weight_format import KERNEL_FORMATS

_ELEMENTS = {"f32": "float", "i32": "int32_t", "u8": "char", "u32": "uint32_t", "u64": "uint64_t"}
_ELEMENTS |= dict.fromkeys(("act", "stored", "any"), "void")
_NOTICE = "// Generated from llmc/abi.py and compiler/kernels/signatures.py, which explain each field."


def sources() -> dict[str, str]:
    """The text of each file, by name."""
    constants = [
        f"constexpr {'int' if value < 2**31 else 'uint32_t'} {name} = {value};"
        for name, value in abi.KERNEL_CONSTANTS.items()
    ]
    types = dict.fromkeys([*map(_record, abi.RECORDS), *(text for op in HAND_WRITTEN for text in _types(op))])
    kernels = map(_declaration, HAND_WRITTEN)
    header = ["#pragma once", "#include <cstdint>", "namespace llmc {", "struct Scratch;", *constants, *types, *kernels]
    return {
        "abi.h": "\n".join([_NOTICE, *header, "}  // namespace llmc", _formats(), ""]),
        "exports.inc": "\n".join([_NOTICE, *map(_export, HAND_WRITTEN), ""]),
    }


def digest() -> str:
    """Changes if any operation's arguments do."""
    return hashlib.sha256(sources()["exports.inc"].encode()).hexdigest()[:16]


def _formats() -> str:
    """A macro with X(number, bits, zeros, coding, group) for each format."""
    calls = (
        f"X({number}, {format.bits}, {int(format.zeros)}, k{format.coding.title()}, {format.group})"
        for number, format in enumerate(KERNEL_FORMATS)
    )
    return f"#define LLMC_EACH_FORMAT(X) {' '.join(calls)}"


def _declaration(op: Op) -> str:
    weak = "__attribute__((weak)) " * (op in OPTIONAL)  # so that a library links without it
    return f"{weak}void {op.symbol}(const {op.name}& op{', Scratch scratch' * _has_scratch(op)});"


def _element(element: str | abi.Record) -> str:
    return element.name if isinstance(element, abi.Record) else _ELEMENTS[element]


def _number(kind: Any) -> str:
    """C++ has Python's names for int, float and bool."""
    return (kind if isinstance(kind, type) else type(kind)).__name__


def _has_scratch(op: Op) -> bool:
    return any(isinstance(kind, Scratch) for kind in op.arguments.values())


def _record(record: abi.Record) -> str:
    fields = [
        f"{_element(kind)} {name}" if isinstance(kind, str) else f"{_element(kind.element)} {name}[{kind.length}]"
        for name, kind in record.fields.items()
    ]
    return "\n".join([f"struct {record.name} {{", *(f"  {field};" for field in fields), "};"])


def _axes(struct: Struct) -> dict[str, tuple[str, int]]:
    """For each named axis, the first array that has it, and its number there."""
    axes: dict[str, tuple[str, int]] = {}
    for name, kind in struct.arguments.items():
        for number, axis in enumerate(kind.axes if isinstance(kind, In) else ()):
            if axis != "_":
                axes.setdefault(axis, (name, number))
    return axes


def _types(struct: Struct) -> Iterator[str]:
    """The definitions that `struct` needs, and then its own."""
    fields = []
    for name, kind in struct.arguments.items():
        if isinstance(kind, Struct):
            yield from _types(kind)
        elif isinstance(kind, Choice):
            options = ", ".join(f"k{option.title().replace('_', '')}" for option in kind.options)
            yield f"enum {kind.name} : int {{ {options} }};"
        if isinstance(kind, Struct | Choice):
            fields.append(f"{kind.name} {name};")
        elif isinstance(kind, In):
            written = isinstance(kind, Out | InOut) or struct.name == "Matrix"  # `pack` fills a matrix
            fields.append(f"{'' if written else 'const '}{_element(kind.element)}* {name};")
        elif not isinstance(kind, Scratch):
            fields.append(f"{'int' if isinstance(kind, Derived) else _number(kind)} {name};")
    fields += [f"int {axis};" for axis in _axes(struct)]
    yield "\n".join([f"struct {struct.name} {{", *(f"  {line}" for line in (*fields, struct.methods) if line), "};"])


def _unpacking(struct: Struct, prefix: str = "") -> Iterator[tuple[str, str]]:
    """(parameter, statement) pairs that fill `op`; either may be empty. `prefix` leads to a struct within it."""
    for name, kind in struct.arguments.items():
        field, parameter = f"op.{prefix}{name}", f"{prefix}{name}".replace(".", "_")
        if isinstance(kind, Struct):
            yield from _unpacking(kind, f"{prefix}{name}.")
        elif isinstance(kind, In):
            tensor = "Maybe" if kind.optional else "Tensor"
            yield f"{tensor} {parameter}", f"{field} = data<{_element(kind.element)}>({parameter});"
        elif isinstance(kind, Scratch):
            yield f"Tensor {parameter}", ""
        elif isinstance(kind, Choice):
            yield f"int {parameter}", f"{field} = {kind.name}({parameter});"
        elif not isinstance(kind, Derived):
            yield f"{_number(kind)} {parameter}", f"{field} = {parameter};"
    for axis, (name, number) in _axes(struct).items():
        yield "", f"op.{prefix}{axis} = size({prefix.replace('.', '_')}{name}, {number});"


def _export(op: Op) -> str:
    parameters, statements = zip(*_unpacking(op), strict=True)
    scratch = ", Scratch{data(scratch), bytes(scratch)}" * _has_scratch(op)
    body = [
        "if (!out.numel()) return;",
        f"{op.name} op{{}};",
        *statements,
        "complete(op);",
        f"{op.symbol}(op{scratch});",
    ]
    return "\n".join(
        [
            "namespace llmc {",
            f"static void call_{op.symbol}({', '.join(filter(None, parameters))}) {{",
            *(f"  {line}" for line in body if line),
            "}",
            "}  // namespace llmc",
            f"TVM_FFI_DLL_EXPORT_TYPED_FUNC(llmc_{op.symbol}, llmc::call_{op.symbol});",
        ]
    )
