"""From the LoRA adapters that the user names to converted ones, and the room that the engine keeps for them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from llmc.abi import LORA_RANKS, MAX_LORA_RANK, MAX_LORA_SLOTS
from llmc.adapters import ADAPTER_FILE, adapter_rank
from llmc.errors import LlmcError
from llmc.files import Frozen
from llmc.metadata import Metadata, round_up
from llmc.runtime.deploy import build_cache

SPARE_SLOTS = 4  # for adapters that are loaded later, unless max_loras says otherwise
MAX_NAME_CHARACTERS = 256
Named = Mapping[str, str | Path] | Iterable[str]  # the latter are NAME=PATH


class Adapter(Frozen):
    name: str
    folder: Path  # in the cache; its name changes with the adapter's files
    rank: int

    @property
    def path(self) -> Path:
        return self.folder / ADAPTER_FILE


def prepare_adapter(name: str, source: str, model: Path) -> Adapter:
    """`source` is PEFT's folder or a Hub name, and `model` a converted folder."""
    if not (0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable()):
        raise LlmcError(f"an adapter's name must have 1 to {MAX_NAME_CHARACTERS} printable characters.")
    folder = build_cache.adapter_folder(source, model)
    return Adapter(name=name, folder=folder.absolute(), rank=adapter_rank(folder))


def named_sources(given: Named | None) -> dict[str, str]:
    if isinstance(given, Mapping):
        return {name: str(source) for name, source in given.items()}
    sources: dict[str, str] = {}
    for text in [given] if isinstance(given, str) else given or ():
        name, _, source = text.partition("=")
        if not (name and source):
            raise LlmcError(f"--lora-modules takes NAME=PATH, such as sql=adapters/sql, not {text!r}.")
        if name in sources:
            raise LlmcError(f"--lora-modules has the name {name!r} twice.")
        sources[name] = source
    return sources


def lora_overrides(given: Mapping[str, Any], adapters: tuple[Adapter, ...] = (), spare: bool = False) -> dict[str, int]:
    """max_loras and max_lora_rank, as the user gave them or as the adapters need. Empty if there are to be none."""
    slots = given.get("max_loras", len(adapters) + SPARE_SLOTS * spare)
    if not len(adapters) <= slots <= MAX_LORA_SLOTS:
        raise LlmcError(f"max_loras is {slots}, and must be from {len(adapters)} (those named) to {MAX_LORA_SLOTS}.")
    needed = min(max((adapter.rank for adapter in adapters), default=1), MAX_LORA_RANK)
    rank = round_up(given.get("max_lora_rank", needed), LORA_RANKS)
    for adapter in adapters:
        check_rank(adapter, rank)
    return {"max_loras": slots, "max_lora_rank": rank} if slots else {}


def check_room(library: Path, metadata: Metadata, rank: int) -> None:
    if (most := metadata.lora.rank if metadata.lora else 0) < rank:
        takes = f"adapters up to rank {most}" if most else "no adapters"
        raise LlmcError(
            f"{library} takes {takes}, and rank {rank} is needed. Run "
            f'`llmc compile --overrides "max_lora_rank={rank}"`, or leave the library out to have it built.'
        )


def check_rank(adapter: Adapter, most: int) -> None:
    if adapter.rank > most:
        remedy = f'Start with --overrides "max_lora_rank={adapter.rank}"'
        remedy = remedy if adapter.rank <= MAX_LORA_RANK else "Merge it with `llmc convert_weight`"
        raise LlmcError(f"the adapter {adapter.name!r} has rank {adapter.rank}, and the limit is {most}. {remedy}.")
