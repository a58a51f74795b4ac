"""Finds and checks what --additional-models names. Loads no TVM, so faults show at once."""

from pathlib import Path

from llmc.config import CONFIG_FILE, TOKENIZER_FILE, ModelConfig
from llmc.errors import LlmcError
from llmc.files import read_json
from llmc.heads import PUBLISHED_FILES, HeadsConfig
from llmc.metadata import Metadata, fingerprint, read_metadata
from llmc.quantization.schemes import SCHEMES
from llmc.runtime.deploy import build_cache, older_libraries
from llmc.runtime.deploy.weight_sources import check_weights
from llmc.weight_format import WeightFormat
from llmc.weights import StoredWeights


def additional_model(mode: str, text: str | Path | None, draft_length: int) -> tuple[str | None, Path | None]:
    """The two parts of PATH[,LIB]."""
    if mode == "disable" and draft_length:
        raise LlmcError("spec_draft_length needs a --speculative-mode: ngram, small_draft or medusa.")
    if text is None:
        if mode == "small_draft":
            raise LlmcError("--speculative-mode small_draft needs the smaller model, as --additional-models PATH.")
        return None, None
    if mode not in ("medusa", "small_draft"):
        raise LlmcError(f"--additional-models is for --speculative-mode medusa or small_draft, and the mode is {mode}.")
    text = str(text)
    path, library = text.rsplit(",", 1) if "," in text and not Path(text).expanduser().exists() else (text, "")
    if not path.strip():
        raise LlmcError("--additional-models is empty. Give PATH or PATH,LIB.")
    return path.strip(), Path(library.strip()).expanduser() if library.strip() else None


def prepare_heads(
    source: str, library: Path | None, config: ModelConfig, model: Metadata, random_weights: bool
) -> tuple[Path, Path]:
    """The converted folder and the library of the heads for a model. What is missing is built once, into the cache."""
    path = Path(source).expanduser()
    if (path / CONFIG_FILE).exists() and not any((path / name).exists() for name in PUBLISHED_FILES):
        raise LlmcError(f"{source} is a converted model, not Medusa heads. Give them as --additional-models PATH.")
    folder = build_cache.heads_folder(source, scheme_like(config.quantization))
    heads = HeadsConfig.find(folder)
    assert heads
    check_heads(heads, config, source)
    shards = model.size("tensor_parallel_shards")
    if library:
        library = older_libraries.runnable(library, folder, heads)
    else:
        library = build_cache.library(folder, heads, model.target, {"tensor_parallel_shards": shards})
    built = read_metadata(library)
    if (built.fingerprint, built.target, built.size("tensor_parallel_shards")) != (
        fingerprint(heads),
        model.target,
        shards,
    ):
        raise LlmcError(
            f"{library} was not built for the heads in {source} on {shards} shard(s) of {model.target.arch}. "
            "Run `llmc compile` on them again, or leave it out to have it built."
        )
    if built.kernel_signatures != model.kernel_signatures:
        raise LlmcError(
            f"the library of the heads in {source} and that of their model are from different builds of llmc. "
            "Run `llmc compile` again on those that you gave, or leave them out to have them built."
        )
    if not random_weights:
        check_weights(built, StoredWeights(folder))
    return folder.absolute(), library.absolute()


def check_heads(heads: HeadsConfig, config: ModelConfig, source: str) -> None:
    arch = config.architecture
    if (heads.hidden_size, heads.vocab_size) != (arch.hidden_size, arch.vocab_size):
        raise LlmcError(
            f"the Medusa heads in {source} are for a hidden size of {heads.hidden_size} and {heads.vocab_size} tokens, "
            f"and the model has {arch.hidden_size} and {arch.vocab_size}. Give heads that were trained for it."
        )
    if heads.quantization.dtype != config.quantization.dtype:
        raise LlmcError(
            f"the Medusa heads in {source} are in {heads.quantization.dtype} and the model in "
            f"{config.quantization.dtype}. Convert them with --quantization {scheme_like(config.quantization)}."
        )
    if not config.quantization.is_usual and heads.quantization.bits != 4:
        raise LlmcError(
            f"the Medusa heads in {source} are in {heads.quantization.name}, and a model in {config.quantization.name} "
            f"runs only heads of 4 bits. Convert them with --quantization {scheme_like(config.quantization)}."
        )


def scheme_like(weights: WeightFormat) -> str:
    """The scheme without calibration that is nearest to a model's."""
    alike: dict[int, str] = {
        scheme.bits: name for name, scheme in SCHEMES.items() if scheme.dtype == weights.dtype and not scheme.calibrated
    }
    return alike.get(weights.bits, alike[0]) if weights.is_usual else alike[4]


def check_same_vocabulary(folder: Path, config: ModelConfig, draft_folder: Path, draft: ModelConfig, name: str) -> None:
    remedy = "A draft model must have the same vocabulary."
    if draft.tokenizer_size != config.tokenizer_size:
        raise LlmcError(f"{name} has {draft.tokenizer_size} tokens and the model {config.tokenizer_size}. {remedy}")
    files = folder / TOKENIZER_FILE, draft_folder / TOKENIZER_FILE
    if all(file.exists() for file in files) and files[0].read_bytes() != files[1].read_bytes():
        ours, theirs = (read_json(file).get("model", {}).get("vocab") for file in files)
        if ours != theirs:
            raise LlmcError(f"{name} numbers its tokens differently from the model. {remedy}")
