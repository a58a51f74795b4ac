"""`--overrides "key=value;key=value"`, with MLC-LLM's keys."""

import difflib
import math
import sys
from collections.abc import Collection, Mapping
from typing import Any

from llmc.errors import LlmcError

# MLC-LLM's keys that change nothing here, and why.
_MEANINGLESS = {
    "opt": "llmc always builds its fastest kernels",
    "max_history_size": "it is for recurrent models",
    "prefix_cache_max_num_recycling_seqs": "the prefix cache keeps whatever fits",
    "prefix_cache_mode": "use --prefix-cache-mode",
    "prefill_mode": "prefill is always mixed into decode steps",
}
# MLC-LLM's keys for what llmc does not do, with the values that ask for none of it.
_UNSUPPORTED = {
    "pipeline_parallel_stages": ("1",),
    "disaggregation": ("0", "false"),
    "attention_sink_size": ("-1", "0"),
    "sliding_window_size": ("-1",),
    "spec_draft_length": ("0",),
    "spec_tree_width": ("1",),
}
_ALIASES = {"max_total_sequence_length": "max_total_seq_length"}


def parse_overrides(given: str | Mapping[str, Any] | None, keys: Collection[str]) -> dict[str, Any]:
    """The values of `keys` that were given: whole numbers from 1, but for a share and the dtypes."""
    values = {}
    readers = {"gpu_memory_utilization": _share, "kv_cache_dtype": _cache_dtype, "activation_dtype": _activation_dtype}
    for key, text in override_pairs(given or {}):
        key = _ALIASES.get(key, key)
        if "=" in text:
            raise LlmcError(f"the override {key} cannot be {text!r}. Separate overrides with semicolons.")
        if key in keys and (key, text) != ("spec_draft_length", "0"):  # which is the default
            values[key] = readers.get(key, _count)(key, text)
        elif key in _MEANINGLESS:
            print(f"Ignoring the override {key}: {_MEANINGLESS[key]}.", file=sys.stderr)
        elif key in _UNSUPPORTED:
            if text.lower() not in _UNSUPPORTED[key]:
                raise LlmcError(f"llmc cannot honour the override {key}={text}. Leave it out.")
        else:
            near = difflib.get_close_matches(key, keys, 1, 0.75)
            hint = f"Did you mean {near[0]}?" if near else f"The keys here are {', '.join(keys)}."
            raise LlmcError(f"unknown override {key!r}. {hint}")
    return values


def override_pairs(given: str | Mapping[str, Any]) -> list[tuple[str, str]]:
    if not isinstance(given, str):
        return [(key, str(value)) for key, value in given.items()]
    parts = [part.strip() for part in given.split(";") if part.strip()]
    for part in parts:
        if "=" not in part:
            raise LlmcError(f'the override {part!r} has no value. Write --overrides "key=value;key=value".')
    return [(key.strip(), text.strip()) for key, _, text in (part.partition("=") for part in parts)]


def _count(key: str, text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 11 and 0 < int(text) < 2**31):
        raise LlmcError(f"the override {key} must be a whole number from 1 to {2**31 - 1}, not {text!r}.")
    return int(text)


def _share(key: str, text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value <= 1:
        raise LlmcError(f"the override {key} must be above 0 and at most 1, such as 0.85, not {text!r}.")
    return value


def _cache_dtype(key: str, text: str) -> str:
    if text not in ("auto", "fp8", "fp8_e4m3"):  # the last is vLLM's other name for fp8
        raise LlmcError(f"the override {key} must be fp8, or auto for the model's own float type, not {text!r}.")
    return text.removesuffix("_e4m3")


def _activation_dtype(key: str, text: str) -> str:
    if text not in ("auto", "int8"):
        hint = " Hopper multiplies int8 at FP8's rate, and it stays closer to the model." * text.startswith("fp8")
        raise LlmcError(f"the override {key} must be int8, or auto for the model's own float type, not {text!r}.{hint}")
    return text
