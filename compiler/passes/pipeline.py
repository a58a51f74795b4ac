"""The passes from the traced model to what the VM runs, in order."""

from collections.abc import Callable
from pathlib import Path

import tvm
from tvm.relax import transform

from llmc.compiler.passes.ordering import drop_ordering
from llmc.compiler.passes.workspace import place_in_workspace

Pass = tuple[str, Callable[[tvm.IRModule], tvm.IRModule]]

# After these, the memory that a library needs is known.
PLANNING: list[Pass] = [
    ("drop_unused", transform.DeadCodeElimination()),
    ("leave_dataflow", transform.ToNonDataflow()),
    ("allow_effects", transform.RemovePurityChecking()),
    ("drop_ordering", drop_ordering),
    ("allocate_outputs", transform.CallTIRRewrite()),
    ("plan_memory", transform.StaticPlanBlockMemory()),
    ("place_in_workspace", place_in_workspace),
]
LOWERING: list[Pass] = [
    ("normalize", transform.Normalize()),
    ("lower_builtins", transform.LowerRuntimeBuiltin()),
    ("compute_scalars", transform.ComputePrimValue()),
    ("lower_shapes", transform.VMShapeLower()),
    ("attach_symbols", transform.AttachGlobalSymbol()),
]


def run(passes: list[Pass], module: tvm.IRModule, dump: Path | None = None) -> tvm.IRModule:
    """With `dump`, the module is written there after each pass."""
    for step in passes:
        name, apply = step
        module = apply(module)
        if dump:
            write_dump(module, dump, f"{(PLANNING + LOWERING).index(step) + 1:02}-{name}")
    return module


def write_dump(module: tvm.IRModule, folder: Path, name: str) -> None:
    (folder / f"{name}.py").write_text(module.script(), encoding="utf-8")
