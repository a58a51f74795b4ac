"""`llmc models`"""

import textwrap
from collections.abc import Iterable

import click


@click.command("models", short_help="List the families, formats and tool syntaxes that llmc supports.")
def command() -> None:
    """List what llmc supports. A family is named by the model_type in a checkpoint's config.json.

    \b
    Example:
      llmc models
    """
    from llmc.compiler.checkpoint.gguf import config as gguf
    from llmc.compiler.checkpoint.importers import METHODS
    from llmc.compiler.families.registry import FAMILIES, VISION_FAMILIES
    from llmc.pooling import ENCODER_TYPES
    from llmc.quantization.ggml import BLOCK_TYPES
    from llmc.quantization.schemes import NAMES
    from llmc.runtime.frontend.parsers.registry import REASONING_FORMATS, TOOL_FORMATS

    sections: dict[str, Iterable[str]] = {
        "Families that generate text (model_type)": sorted(FAMILIES.keys() - set(ENCODER_TYPES)),
        "Families that also take images": sorted(VISION_FAMILIES),
        "Encoders, which embed or rerank": sorted(ENCODER_TYPES),
        "Schemes for a 16-bit checkpoint (--quantization)": NAMES,
        "Quantized checkpoints that run as they are (quant_method)": sorted(METHODS),
        "GGUF architectures": sorted(gguf.FAMILIES),
        "GGUF types": ("F32", "F16", "BF16", *BLOCK_TYPES),
        "Tool syntaxes (--tool-call-parser)": sorted(TOOL_FORMATS),
        "Reasoning syntaxes (--reasoning-parser)": sorted(REASONING_FORMATS),
    }
    wrapper = textwrap.TextWrapper(100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
    click.echo("\n\n".join(f"{title}\n{wrapper.fill(', '.join(names))}" for title, names in sections.items()))
