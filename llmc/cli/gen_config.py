"""`llmc gen_config`"""

from pathlib import Path
from typing import Any

import click

from llmc.cli import mlc_flags

_COUNT = click.IntRange(1, 2**31 - 1)


@click.command("gen_config", cls=mlc_flags.Abbreviable, short_help="Write a model's config, tokenizer and template.")
@click.argument("model")
@click.option("--quantization", metavar="SCHEME", help="[default: that of the weights in the output folder]")
@click.option("--embedding-bits", type=int, metavar="4|8", help="As given to convert_weight.")
@click.option("--conv-template", metavar="NAME|FILE", help="Such as chatml, or LM.  [default: the checkpoint's own]")
@click.option("--tensor-parallel-shards", type=click.IntRange(1, 8), metavar="N", help="Ranks, 1 to 8.  [default: 1]")
@click.option("--context-window-size", type=_COUNT, metavar="N", help="Tokens in a sequence.  [default: the model's]")
@click.option("--prefill-chunk-size", type=_COUNT, metavar="N", help="Tokens in a step.  [default: 2048]")
@click.option("--max-batch-size", type=_COUNT, metavar="N", help="Sequences in a step.  [default: 128]")
@mlc_flags.MODEL_TYPE
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The folder to write.")
@click.option("--sliding-window-size", type=int, hidden=True)
@mlc_flags.unsupported("--attention-sink-size", "Leave it out.", "-1", "0")
@mlc_flags.unsupported("--pipeline-parallel-stages", "Split the model with --tensor-parallel-shards.", "1")
@mlc_flags.unsupported("--disaggregation", "Leave it out.", "0", "false")
def command(model: str, quantization: str | None, output: Path, **options: Any) -> None:
    """Write llmc-config.json, the tokenizer and the chat template for MODEL, a checkpoint's folder or Hub name.

    \b
    Example:
      llmc gen_config HuggingFaceTB/SmolLM2-135M-Instruct --quantization q4f16_1 -o dist/smol
    """
    from llmc.compiler.convert.heads.published import means_heads
    from llmc.compiler.gen_config.config import gen_config
    from llmc.config import CONFIG_FILE

    if means_heads(model, options["model_type"]):
        click.echo("Medusa heads need no config but the one that `llmc convert_weight` writes.", err=True)
        return
    config = gen_config(model, output, quantization, **options)
    shards = config.tensor_parallel_shards
    click.echo(
        f"Wrote {output / CONFIG_FILE}: {config.model_type}, {config.quantization.name}, "
        f"{config.context_window_size} tokens of context, {shards} shard{'s' * (shards > 1)}"
    )
