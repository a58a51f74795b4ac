"""`llmc compile`"""

from pathlib import Path

import click

from llmc.cli import mlc_flags
from llmc.cli.options import overrides_option
from llmc.errors import LlmcError


def _config_path(model: str) -> Path:
    """An MLC-LLM folder gets the config that `llmc serve` will give it, in the cache."""
    from llmc.config import CONFIG_FILE, MLC_CONFIG
    from llmc.runtime.deploy.build_cache import model_folder

    path = Path(model).expanduser()
    folder = path.parent if path.name == MLC_CONFIG else path
    if (folder / CONFIG_FILE).exists():  # scripts written for MLC-LLM name its file after llmc's gen_config too
        return folder
    return (
        model_folder(model, None, weights=False)
        if model.startswith("HF://") or (folder / MLC_CONFIG).exists()
        else path
    )


@click.command("compile", cls=mlc_flags.Abbreviable, short_help="Compile a configured model to one shared library.")
@click.argument("model")
@click.option("--device", default="auto", show_default=True, help="auto, cpu or cuda.")
@click.option("--arch", help="sm_75 or newer; x86-64-v4-vnni, -v4, -v3 or generic.  [default: this host's]")
@overrides_option(
    '"key=value;..." over context_window_size, prefill_chunk_size, max_batch_size, tensor_parallel_shards and '
    "max_lora_rank; or kv_cache_dtype=fp8 and activation_dtype=int8, which speeds up large steps on sm_90."
)
@click.option("--debug-dump", type=click.Path(path_type=Path), help="A folder for the module after each pass.")
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The library to write.")
@click.option("--quantization", hidden=True)
@mlc_flags.COMPILE
def command(
    model: str,
    device: str,
    arch: str | None,
    overrides: str,
    debug_dump: Path | None,
    output: Path,
    quantization: str | None,
) -> None:
    """Compile MODEL: a folder from gen_config or from MLC-LLM, its config file, or converted Medusa heads. Needs
    neither the weights nor a GPU.

    \b
    Example:
      llmc compile dist/smol --device cuda --arch sm_90 -o dist/smol/lib.so
    """
    from llmc.config import ModelConfig
    from llmc.heads import HeadsConfig
    from llmc.metadata import COMPILE_KEYS
    from llmc.overrides import parse_overrides
    from llmc.quantization.schemes import describes
    from llmc.targets import choose_target

    if output.suffix in (".tar", ".wasm"):
        raise LlmcError(f"llmc builds shared libraries, not {output.suffix} files. Give -o a name such as lib.so.")
    config = HeadsConfig.find(Path(model).expanduser()) or ModelConfig.load(_config_path(model))
    target = choose_target(device, arch)
    if quantization and not describes(quantization, config.quantization):
        raise LlmcError(
            f"{model} is configured for {config.quantization.name}, not {quantization}. "
            "Leave out --quantization, or give it to `llmc gen_config`."
        )
    sizes = parse_overrides(overrides, COMPILE_KEYS)
    what = "Medusa heads" if isinstance(config, HeadsConfig) else config.model_type
    click.echo(f"Compiling {what} in {config.quantization.name} for {target.arch}", err=True)

    from llmc.compiler.compile import compile_library

    compile_library(config, target, output, sizes, dump=debug_dump, shown=True)
    click.echo(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB)")
