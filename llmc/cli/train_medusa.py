"""`llmc train_medusa`"""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

import click

from llmc.cli.options import DEVICE, MODEL_LIB, QUANTIZATION
from llmc.errors import LlmcError


def _check_output(output: Path) -> None:
    """Before the work, which takes minutes."""
    from llmc.files import read_json

    config = output / "config.json"
    if any(output.glob("llmc-*.json")) or (
        config.exists() and not read_json(config).keys() <= _config("", 0, 0).keys()
    ):
        raise LlmcError(f"{output} holds a model or other heads. Give the new heads a folder of their own.")
    try:
        output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output).close()
    except OSError as error:
        raise LlmcError(f"cannot write in {output}: {error.strerror}.") from error


def _config(model: str, heads: int, layers: int) -> dict[str, Any]:
    return {"base_model_name_or_path": model, "medusa_num_heads": heads, "medusa_num_layers": layers}


def _read_prompts(path: Path) -> list[str]:
    from llmc.files import read_text

    if not (prompts := [line.rstrip() for line in read_text(path).split("\n") if line.strip()]):
        raise LlmcError(f"{path} has no prompts. Put one on each line, or leave out --prompts.")
    return prompts


@click.command("train_medusa", short_help="Fit Medusa heads on text that the model writes itself.")
@click.argument("model")
@MODEL_LIB
@DEVICE
@QUANTIZATION
@click.option("--heads", default=3, show_default=True, type=click.IntRange(1, 16))
@click.option("--layers", default=1, show_default=True, type=click.IntRange(1, 8), help="In each head.")
@click.option("--tokens", default=250_000, show_default=True, type=click.IntRange(min=1000), help="Of text to write.")
@click.option("--epochs", default=2, show_default=True, type=click.IntRange(min=1))
@click.option("--prompts", type=click.Path(path_type=Path), help="A file with one on each line.  [default: made up]")
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The folder for the heads.")
def command(
    model: str, heads: int, layers: int, tokens: int, epochs: int, prompts: Path | None, output: Path, **library: Any
) -> None:
    """Have MODEL answer prompts, and fit heads that foresee its answers. MODEL is a converted folder, a checkpoint
    or a Hub name. The text is written on --device, and the heads are fitted on the CPU.

    \b
    Example:
      llmc train_medusa dist/smol -o dist/smol-heads
    """
    from llmc.compiler.convert.heads.fit import fit_heads
    from llmc.compiler.convert.heads.published import write_heads
    from llmc.files import replacing
    from llmc.offline import own_text
    from llmc.runtime.deploy.deployment import prepare
    from llmc.runtime.executor.executor import Executor
    from llmc.runtime.system.resources import available_host_memory
    from llmc.weights import StoredWeights

    requests = _read_prompts(prompts) if prompts else None
    _check_output(output)
    deployment = prepare(model, overrides={"max_num_sequence": own_text.BATCH}, generating=True, **library)
    arch = deployment.config.architecture
    if tokens > (most := available_host_memory() // 2 // (4 * arch.hidden_size)):
        raise LlmcError(f"the hidden states of {tokens:,} tokens do not fit in memory. Give --tokens {most} or less.")
    with contextlib.closing(Executor(deployment)) as executor:
        text = own_text.write_text(deployment, executor, requests, tokens)
    weights = StoredWeights(deployment.folder)
    fitted = fit_heads(text, weights, arch.vocab_size, heads=heads, layers=layers, epochs=epochs)
    file = write_heads(fitted.tensors, output)
    with replacing(output / "config.json") as partial:
        partial.write_text(json.dumps(_config(model, heads, layers), indent=2) + "\n", encoding="utf-8")
    for number, (first, five) in enumerate(zip(fitted.first_choice, fitted.first_five, strict=True), start=1):
        click.echo(f"Head {number} on held-out answers: first choice {first:.0%} right, first five {five:.0%}")
    click.echo(f"Wrote {file}")
