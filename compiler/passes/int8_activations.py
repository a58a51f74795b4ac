"""8-bit activations: marks the matrices that get an INT8 copy for large steps. It follows sharding."""

from llmc.abi import MAX_INT8_COLUMNS
from llmc.compiler.nn.block import Block
from llmc.errors import LlmcError
from llmc.targets import Target
from llmc.weight_format import WeightFormat


def use_int8_activations(model: Block, weights: WeightFormat, target: Target) -> None:
    """For the layers' dense matrices. One that was left unquantized is taken to be too sensitive."""
    refusal = "activation_dtype=int8 needs"
    if target.device == "cpu":
        raise LlmcError(
            f"{refusal} a GPU, so give --device cuda. Or leave it out: the CPU always rounds a quantized matrix's "
            "inputs to 8 bits."
        )
    if target.arch != "sm_90":
        raise LlmcError(
            f"{refusal} a Hopper GPU (sm_90), such as an H100, and this is for {target.arch}. Leave it out."
        )
    if weights.dtype == "float32":
        raise LlmcError(f"{refusal} a scheme in float16 or bfloat16, such as q4f16_1, not {weights.name}.")
    linears = [one for block in model.blocks() for one in block.matrices.values() if one.spec.dense and one.format.bits]
    if not linears:
        raise LlmcError(
            f"{refusal} quantized matrices besides experts, and {weights.name} has none here. Leave it out, "
            "or give a --quantization such as q4f16_1 or q4bf16_1."
        )
    for linear in linears:
        if linear.packed_columns > MAX_INT8_COLUMNS:
            raise LlmcError(
                f"{refusal} matrices of at most {MAX_INT8_COLUMNS} columns on a shard, and {linear.name} has "
                f"{linear.packed_columns}. Leave it out, or raise tensor_parallel_shards."
            )
        linear.takes_int8 = True
