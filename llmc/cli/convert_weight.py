"""`llmc convert_weight`"""

import contextlib
import math
from pathlib import Path
from typing import Any

import click

from llmc.cli import mlc_flags
from llmc.errors import LlmcError

CALIBRATION_TOKENS = 16384


@click.command("convert_weight", cls=mlc_flags.Abbreviable, short_help="Quantize a checkpoint's weights.")
@click.argument("model")
@click.option(
    "--quantization",
    metavar="SCHEME",
    help="auto, auto_cal, q4f16_1, q4bf16_1, q4f32_1, q4f16_cal, q8f16_1, q0f16, q0bf16 or q0f32. "
    "Not needed if already quantized.",
)
@click.option(
    "--bits-per-weight",
    type=click.FloatRange(3.5, 16),
    help="The budget of auto, or of auto_cal, which it otherwise implies.  [default: 4.9; up to 6.1 for small models]",
)
@click.option("--embedding-bits", type=int, metavar="4|8", help="[default: 8 if the embedding is the head too]")
@click.option(
    "--calibration-text",
    type=click.Path(path_type=Path),
    help="For calibration.  [default: text that the model samples]",
)
@click.option(
    "--calibration-tokens",
    type=click.IntRange(16),
    help=f"The most that calibration uses.  [default: {CALIBRATION_TOKENS}]",
)
@click.option("--lora-adapter", metavar="ADAPTER", help="Merge this PEFT adapter into MODEL first.")
@mlc_flags.MODEL_TYPE
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The folder to write.")
@click.option("--source", default="auto", hidden=True)
@mlc_flags.meaningless("--source-format", "llmc tells the format from the files")
@click.option("--device", default="auto", help="Where calibration runs: auto, cpu or cuda. The weights suit all.")
def command(
    model: str,
    quantization: str | None,
    embedding_bits: int | None,
    bits_per_weight: float | None,
    calibration_text: Path | None,
    calibration_tokens: int | None,
    lora_adapter: str | None,
    model_type: str | None,
    output: Path,
    source: str,
    device: str,
) -> None:
    """Quantize the weights of MODEL, a checkpoint's folder, a GGUF file or a Hub name. Weights that are quantized
    already are imported as they are. MODEL may be Medusa heads; --model-type medusa takes those inside a checkpoint.
    MODEL may be a LoRA adapter, which is merged into its base.

    \b
    Example:
      llmc convert_weight HuggingFaceTB/SmolLM2-135M-Instruct --quantization q4f16_1 -o dist/smol
    """
    from llmc.compiler.convert.heads.convert import convert_heads
    from llmc.compiler.convert.heads.published import means_heads
    from llmc.compiler.convert.weights import convert_weight
    from llmc.files import read_text
    from llmc.quantization.schemes import AUTO_CALIBRATED, CALIBRATED, MIXED
    from llmc.weights import WEIGHTS_FILE

    if means_heads(model, model_type):
        if bits_per_weight:
            raise LlmcError("Medusa heads take no --bits-per-weight. Give them the model's --quantization.")
        heads = convert_heads(model, output, quantization)
        click.echo(f"Wrote {output / WEIGHTS_FILE}: {heads.heads} Medusa heads in {heads.quantization.name}")
        return
    weights = None if source == "auto" else source
    if bits_per_weight and math.isnan(bits_per_weight):
        raise LlmcError("--bits-per-weight must be a number, such as 4.9.")
    if device != "auto" and quantization not in CALIBRATED and (quantization == "auto" or not bits_per_weight):
        click.echo("Ignoring --device: the weights are converted on the CPU, and suit every device.", err=True)
    if bits_per_weight and quantization in (None, "q4f16_cal"):
        quantization = AUTO_CALIBRATED
    elif bits_per_weight and quantization not in MIXED:
        raise LlmcError(f"{quantization} has one width, so it takes no --bits-per-weight. Use auto or auto_cal.")
    options: dict[str, Any] = {"model_type": model_type, "weights": weights, "bits_per_weight": bits_per_weight}
    with contextlib.ExitStack() as stack:
        if quantization in CALIBRATED:
            if weights:
                raise LlmcError(f"{quantization} takes no --source. Give the folder that has the weights as MODEL.")
            if lora_adapter:
                raise LlmcError(f"{quantization} takes no --lora-adapter. Give the adapter as MODEL.")
            from llmc.offline.calibration import Request, calibrating

            text = read_text(calibration_text) if calibration_text else None
            tokens = calibration_tokens or CALIBRATION_TOKENS
            request = Request(model, model_type, quantization, embedding_bits, bits_per_weight, text, tokens)
            options["calibration"] = stack.enter_context(calibrating(request, output, device))
        elif calibration_text or calibration_tokens:
            raise LlmcError(
                "only q4f16_cal and auto_cal are calibrated. Give one as --quantization, or drop the calibration flags."
            )
        done = convert_weight(model, output, quantization, embedding_bits, adapter=lora_adapter, **options)
    click.echo(
        f"Wrote {output / WEIGHTS_FILE}: {done.format.name}, {done.size / 1e6:,.1f} MB, "
        f"{done.bits_per_weight:.2f} bits a weight"
    )
