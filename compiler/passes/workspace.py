"""A Relax pass that moves every planned tensor into one workspace, so that running a function allocates nothing."""

import math

import tvm
from tvm import relax, tirx

from llmc.metadata import ALIGNMENT, ITEM_BYTES, round_up

ATTRIBUTE = "llmc.workspace_end"
ORDER = ("step", "features", "logits", "sample", "encode")  # of the functions that a library may have


def _is(value: relax.Expr, op: str) -> bool:
    return isinstance(value, relax.Call) and value.op == tvm.ir.Op.get(op)


def place_in_workspace(module: tvm.IRModule) -> tvm.IRModule:
    """Follows StaticPlanBlockMemory. Each function gains a first argument, the workspace.

    The functions take turns and read each other's results, so each gets a region of its own, in ORDER. Where each
    region ends is left in the module's ATTRIBUTE.
    """
    module, ends, end = module.clone(), {}, 0
    present = {function.name_hint for function in module.get_global_vars()}
    for name in ORDER:
        if name in present:
            module[name], end = _place(module[name], end)
        ends[name] = end
    return module.with_attr(ATTRIBUTE, ends)


def _place(function: relax.Function, end: int) -> tuple[relax.Function, int]:
    workspace = relax.Var("workspace", relax.TensorType(ndim=1, dtype="uint8"))
    offsets: dict[relax.Var, int] = {}
    views: dict[tuple[int, str], relax.Var] = {}  # the layers reuse a few tensors, which need only be made once
    bindings = []

    def view(offset: int, shape: relax.Expr, dtype: relax.Expr, like: relax.Var) -> relax.Call:
        arguments = [workspace, relax.prim_value(tirx.IntImm("int64", offset)), shape, dtype]
        return relax.Call(relax.ExternFunc("llmc_view"), arguments, ty_args=[like.ty])

    for binding in (binding for block in function.body.blocks for binding in block.bindings):
        value = binding.value
        if _is(value, "relax.builtin.alloc_tensor"):  # the planner leaves out a result whose size is fixed
            shape, dtype = list(value.args)[:2]
            if not all(isinstance(size, tirx.IntImm) for size in shape.values):
                raise ValueError(f"{binding.var.name} has a size without an upper bound")
            binding = relax.VarBinding(binding.var, view(end, shape, dtype, binding.var))
            end += round_up(math.prod(map(int, shape.values)) * ITEM_BYTES[str(binding.var.ty.dtype)], ALIGNMENT)
        if _is(value, "relax.memory.alloc_storage"):
            offsets[binding.var] = end
            end += round_up(int(value.args[0].values[0]), ALIGNMENT)
            continue
        if _is(value, "relax.memory.alloc_tensor"):
            storage, _, shape, dtype = list(value.args)[:4]
            key = (offsets[storage], f"{[str(size) for size in shape.values]} {binding.var.ty.dtype}")
            binding = relax.VarBinding(binding.var, views.get(key, view(offsets[storage], shape, dtype, binding.var)))
            views.setdefault(key, binding.var)
        bindings.append(binding)
    body = relax.SeqExpr([relax.BindingBlock(bindings)], function.body.body)
    placed = relax.Function([workspace, *function.params], body, function.ret_ty, function.is_pure, function.attrs)
    return placed.with_attr("num_input", int(function.attrs["num_input"]) + 1), end
