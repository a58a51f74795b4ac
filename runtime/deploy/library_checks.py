"""Whether a library suits a config, the user's settings and this host's processor and GPUs."""

import importlib.metadata
import json
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llmc.config import ModelConfig
from llmc.errors import LlmcError
from llmc.library_checksum import check_checksum
from llmc.metadata import SIZE_FIELDS, Metadata, fingerprint, flatten
from llmc.targets import CPU_ARCHS, choose_target, cpu_features, cuda_gpus, sm_number
from llmc.weight_format import WeightFormat

MOST_LISTED = 12


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> str:
    """The keys whose values differ, with both. Empty if none does."""

    def show(value: Any) -> str:
        text = json.dumps(value)
        return text if len(text) <= 48 else f"{text[:45]}..."

    def describe(name: str, one: Any, other: Any) -> str:
        if isinstance(one, list) and isinstance(other, list) and len(one) != len(other):
            one, other = len(one), len(other)  # such as the layers
        return f"{name.removeprefix('architecture.').removeprefix('kinds.')} {show(one)} vs {show(other)}"

    names = [name for name in {**first, **second} if first.get(name) != second.get(name)]
    names.sort(key=lambda name: name not in first or name not in second)  # those that both have say more
    listed = [describe(name, first.get(name), second.get(name)) for name in names[:MOST_LISTED]]
    return "; ".join([*listed, f"and {len(names) - MOST_LISTED} more"] if names[MOST_LISTED:] else listed)


def check_format(folder: Path, configured: WeightFormat, stored: WeightFormat) -> None:
    in_detail = (flatten(format.model_dump()) for format in (configured, stored))
    if found := differences(configured.outline, stored.outline) or differences(*in_detail):
        raise LlmcError(
            f"the config and the weights in {folder} disagree (config, weights): {found}.\n"
            "Run `llmc gen_config` again with the options that `llmc convert_weight` had."
        )


def check_library(path: Path, metadata: Metadata, config: ModelConfig, given: Mapping[str, Any], device: str) -> None:
    """`given` are the run-time overrides."""
    if metadata.heads:
        raise LlmcError(f"{path} is a library of Medusa heads, not of a model.")
    built, wanted, target = metadata.fingerprint | metadata.overrides, fingerprint(config), metadata.target
    built.pop("max_lora_rank", None)  # deploy/adapters.py checks it, where there are adapters
    for key in SIZE_FIELDS:
        if wanted[key] == metadata.fingerprint[key]:  # then `compile --overrides` had the last word
            wanted[key] = built[key]
        asked = (key == "max_batch_size" and given.get("max_num_sequence")) or given.get(key)
        if asked:  # a library can do less than it was built for, but not on other shards
            wanted[key] = asked if key == "tensor_parallel_shards" else max(asked, built[key])
    for key, dtype in metadata.dtype_overrides.items():
        built[key], wanted[key] = dtype, given.get(key, dtype)
    built |= {"device": target.device, "processor": target.machine, "TVM": _series(metadata.tvm_version)}
    wanted |= {"device": target.device if device == "auto" else device, "processor": platform.machine()}
    wanted["TVM"] = _series(importlib.metadata.version("apache-tvm"))
    if target.device == "cpu" and (lacking := sorted(set(CPU_ARCHS[target.arch]) - cpu_features())):
        built["arch"], wanted["arch"] = target.arch, choose_target("cpu").arch
        built["needs"], wanted["needs"] = " ".join(lacking), "absent"
    if found := differences(built, wanted):
        raise mismatch(path, found)
    check_checksum(path)


def mismatch(path: Path, found: str) -> LlmcError:
    return LlmcError(
        f"{path} was built for something else (library vs here): {found}.\n"
        "Run `llmc compile` again, or leave the library out to have it built."
    )


def _series(version: str) -> str:
    return ".".join(version.split(".")[:2])


def choose_gpus(
    path: Path, metadata: Metadata, chosen: tuple[int, ...], shards: int, replicas: int = 1
) -> tuple[int, ...]:
    """A GPU that can run the library for each of this host's `shards`, replica by replica; none on the CPU."""
    if metadata.target.device == "cpu":
        return ()
    arch, present = metadata.target.arch, [gpu.arch for gpu in cuda_gpus()]
    if not present:
        raise LlmcError(
            f'{path} was built for something else (library vs here): device "cuda" vs "cpu"; no NVIDIA driver or GPU '
            "was found.\nRun `llmc compile --device cpu`, or serve it on a GPU host."
        )
    first, ranks = chosen[0] if chosen else 0, f"{replicas} replicas of " * (replicas > 1) + f"{shards} shard(s)"
    gpus = chosen if len(chosen) > 1 else tuple(range(first, first + shards * replicas))
    if len(gpus) != shards * replicas:
        raise LlmcError(f"--device names {len(gpus)} GPUs, and {path} puts {ranks} on this host.")
    for gpu in gpus:
        if gpu >= len(present):
            raise LlmcError(f"{ranks} need CUDA devices {list(gpus)}, and this host has {len(present)}.")
        # A GPU binary runs on later GPUs of its own generation only.
        if sm_number(arch) // 10 != sm_number(present[gpu]) // 10 or sm_number(arch) > sm_number(present[gpu]):
            raise LlmcError(
                f'{path} was built for something else (library vs here): arch "{arch}" vs "{present[gpu]}".\n'
                f"Run `llmc compile --device cuda --arch {present[gpu]}`."
            )
    return gpus
