"""`llmc convert_adapter`, which `llmc serve` runs for each LoRA adapter that is not yet in its cache."""

from pathlib import Path

import click


@click.command("convert_adapter", hidden=True)
@click.argument("adapter")
@click.option("--model", required=True, type=click.Path(path_type=Path))
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path))
def command(adapter: str, model: Path, output: Path) -> None:
    from llmc.compiler.convert.adapter import convert_adapter

    convert_adapter(adapter, model, output)
