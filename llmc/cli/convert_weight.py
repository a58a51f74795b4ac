"""`llmc convert_weight`"""

import contextlib
from pathlib import Path

import click

from llmc.cli import mlc_flags
from llmc.errors import LlmcError

CALIBRATION_TOKENS = 16384


@click.command("convert_weight", cls=mlc_flags.Abbreviable, short_help="Quantize a checkpoint's weights.")
@click.argument("model")
@click.option(
    "--quantization",
    metavar="SCHEME",
    help="q4f16_1, q4bf16_1, q4f32_1, q4f16_cal, q8f16_1, q0f16, q0bf16 or q0f32. Not needed if already quantized.",
)
@click.option("--embedding-bits", type=int, metavar="4|8", help="[default: 8 if the embedding is the head too]")
@click.option(
    "--calibration-text", type=click.Path(path_type=Path), help="For q4f16_cal.  [default: text that the model samples]"
)
@click.option(
    "--calibration-tokens",
    type=click.IntRange(16),
    help=f"The most that q4f16_cal uses.  [default: {CALIBRATION_TOKENS}]",
)
@click.option("--lora-adapter", metavar="ADAPTER", help="Merge this PEFT adapter into MODEL first.")
@mlc_flags.MODEL_TYPE
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The folder to write.")
@click.option("--source", default="auto", hidden=True)
@mlc_flags.meaningless("--source-format", "llmc tells the format from the files")
@mlc_flags.meaningless("--device", "the weights are converted on the CPU, and suit every device")
def command(
    model: str,
    quantization: str | None,
    embedding_bits: int | None,
    calibration_text: Path | None,
    calibration_tokens: int | None,
    lora_adapter: str | None,
    model_type: str | None,
    output: Path,
    source: str,
) -> None:
    """Quantize the weights of MODEL, a checkpoint's folder, a GGUF file or a Hub name. Weights that are quantized
    already are imported as they are. MODEL may be Medusa heads; --model-type medusa takes those inside a checkpoint.
    MODEL may be a LoRA adapter, which is merged into its base.

    \b
    Example:
      llmc convert_weight HuggingFaceTB/SmolLM2-135M-Instruct --quantization q4f16_1 -o dist/smol
    """
    from llmc.compiler.checkpoint.checkpoint import Checkpoint
    from llmc.compiler.convert.heads.convert import convert_heads
    from llmc.compiler.convert.heads.published import means_heads
    from llmc.compiler.convert.weights import convert_weight
    from llmc.weights import WEIGHTS_FILE

    if means_heads(model, model_type):
        heads = convert_heads(model, output, quantization)
        click.echo(f"Wrote {output / WEIGHTS_FILE}: {heads.heads} Medusa heads in {heads.quantization.name}")
        return
    weights = None if source == "auto" else source
    with contextlib.ExitStack() as stack:
        fit = None
        if quantization == "q4f16_cal":
            checkpoint = Checkpoint(model, model_type=model_type)  # faults in the flags show before the long work
            checkpoint.format(quantization, embedding_bits)
            checkpoint.check_output(output)
            if checkpoint.pooled:
                raise LlmcError("q4f16_cal is for models that generate. Leave --quantization out, or give q8f16_1.")
            if weights:
                raise LlmcError("q4f16_cal takes no --source. Give the folder that has the weights as MODEL.")
            if lora_adapter:
                raise LlmcError("q4f16_cal takes no --lora-adapter. Give the adapter as MODEL.")
            from llmc.offline.calibration import calibrating

            tokens = calibration_tokens or CALIBRATION_TOKENS
            fit = stack.enter_context(calibrating(model, output, calibration_text, tokens, model_type))
        elif calibration_text or calibration_tokens:
            raise LlmcError(
                "only q4f16_cal is calibrated. Add --quantization q4f16_cal, or drop the calibration flags."
            )
        done = convert_weight(
            model,
            output,
            quantization,
            embedding_bits,
            model_type=model_type,
            weights=weights,
            fit=fit,
            adapter=lora_adapter,
        )
    click.echo(
        f"Wrote {output / WEIGHTS_FILE}: {done.format.name}, {done.size / 1e6:,.1f} MB, "
        f"{done.bits_per_weight:.2f} bits a weight"
    )
