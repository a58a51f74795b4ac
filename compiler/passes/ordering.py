"""Removes the calls that only kept writes to state alive and in order, once no later pass can drop or move one."""

import tvm
from tvm import relax

from llmc.compiler.nn.ops import AFTER


def drop_ordering(module: tvm.IRModule) -> tvm.IRModule:
    """It precedes memory planning, which would otherwise keep each writer's result until the next writer."""
    module = module.clone()
    for name, function in module.functions_items():
        blocks = [
            relax.BindingBlock([_without(binding) for binding in block.bindings]) for block in function.body.blocks
        ]
        body = relax.SeqExpr(blocks, function.body.body)
        module[name] = relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)
    return module


def _without(binding: relax.Binding) -> relax.Binding:
    call = binding.value
    if isinstance(call, relax.Call) and isinstance(call.op, relax.ExternFunc) and call.op.global_symbol == AFTER:
        return relax.VarBinding(binding.var, call.args[0])
    return binding
