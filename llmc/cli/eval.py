"""`llmc eval`"""

import json
import sys
from pathlib import Path

import click

from llmc.cli.options import MODEL_LIB, overrides_option
from llmc.errors import LlmcError

_LINES = {
    "quantization": "Quantization      {}",
    "bits_per_weight": "Bits a weight     {:.2f}",
    "tokens": "Tokens scored     {}",
    "perplexity": "Perplexity        {:.3f}",
    "reference_perplexity": "  the reference's {:.3f}",
    "kl": "KL divergence     {:.4f}",
    "kl_standard_error": "  standard error  {:.4f}",
    "top1_agreement": "Top-1 agreement   {:.1%}",
}


@click.command("eval", short_help="Measure what quantization costs: perplexity, and KL from a reference.")
@click.argument("model")
@click.option("--text", required=True, type=click.Path(path_type=Path), help="The text to score.")
@click.option("--reference", help="A checkpoint, which is run in float32, or another converted folder.")
@MODEL_LIB
@click.option("--device", default="auto", show_default=True, help="auto, cpu or cuda.")
@overrides_option("kv_cache_dtype=fp8 or activation_dtype=int8, for MODEL alone.")
@click.option("--windows", type=click.IntRange(1), default=8, show_default=True, help="The most windows to score.")
@click.option("--window-size", type=click.IntRange(4), default=512, show_default=True, help="Tokens in a window.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(
    model: str,
    text: Path,
    reference: str | None,
    model_lib: Path | None,
    device: str,
    overrides: str,
    windows: int,
    window_size: int,
    as_json: bool,
) -> None:
    """Score MODEL, a converted folder, through its compiled library, on the second half of each window of a text.

    \b
    Example:
      llmc eval dist/smol --text notes.txt --reference HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from llmc.abi import MIN_INT8_TOKENS
    from llmc.config import ModelConfig
    from llmc.files import read_text
    from llmc.metadata import DTYPE_KEYS
    from llmc.offline.scoring import score
    from llmc.offline.windows import cut_windows, folder_tokenizer
    from llmc.overrides import parse_overrides
    from llmc.runtime.deploy.build_cache import model_folder
    from llmc.runtime.deploy.deployment import prepare

    def cut(name: str, folder: Path) -> list[list[int]]:
        if (context := ModelConfig.load(folder).context_window_size) < window_size:
            raise LlmcError(f"{name} has a context of {context} tokens. Lower --window-size to that.")
        return cut_windows(folder_tokenizer(folder, name), content, window_size, windows)

    given = parse_overrides(overrides, DTYPE_KEYS)
    content, folder = read_text(text), model_folder(model, None, library=model_lib)
    if not (tokens := cut(model, folder)):
        raise LlmcError(f"{text} has fewer than {window_size} tokens. Give more text, or lower --window-size.")
    if len(tokens) < windows:
        print(f"Note: {text} fills only {len(tokens)} of {windows} windows.", file=sys.stderr)
    room = {"max_total_seq_length": window_size}
    baseline = None
    if reference:
        other = model_folder(reference, "q0f32")
        sizes = {ModelConfig.load(each).tokenizer_size for each in (folder, other)}
        if cut(reference, other) != tokens or len(sizes) > 1:
            raise LlmcError(f"{reference} has another tokenizer than {model}. Give the checkpoint that it came from.")
        baseline = prepare(other, device=device, mode="interactive", overrides=room, generating=True)
    scored = prepare(
        folder, model_lib=model_lib, device=device, mode="interactive", overrides=room | given, generating=True
    )
    if scored.metadata.int8_copy_bytes and window_size < (least := 2 * MIN_INT8_TOKENS + 2):
        raise LlmcError(f"windows of {window_size} tokens are too short for 8-bit activations. Give {least} or more.")
    report = score(scored, baseline, tokens)
    click.echo(json.dumps(report) if as_json else "\n".join(_LINES[key].format(value) for key, value in report.items()))
