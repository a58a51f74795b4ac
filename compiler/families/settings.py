"""A checkpoint's config, read key by key so that every complaint can name its key."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self, TypeVar

from llmc.errors import LlmcError
from llmc.weight_specs import MAX_LAYERS

Choice = TypeVar("Choice")
# Far more than any model has. Something is made for each of these, so a damaged count would use up the memory.
_MOST = dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer"), MAX_LAYERS)
_MOST |= dict.fromkeys(("hidden_size", "n_embd", "head_dim", "kv_channels"), 1 << 17)
_MOST |= dict.fromkeys(("num_attention_heads", "num_key_value_heads", "n_head"), 1 << 12)
_MOST |= dict.fromkeys(("model_max_length", "max_seq_length"), 10**31)  # transformers writes 1e30 for no limit


@dataclass(frozen=True)
class Settings:
    """A getter's default stands for a key that is absent or null; with no default, the key is required."""

    values: Mapping[str, Any]
    source: object  # the file, for messages
    prefix: str = ""  # where in the file these values are

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def with_defaults(self, **defaults: Any) -> Self:
        """Fill in absent keys only: an explicit null often means "off"."""
        return replace(self, values={**defaults, **self.values})

    def section(self, key: str) -> Self:
        value = self._get(key, {})
        if not isinstance(value, dict):
            self.malformed(key, "an object")
        return replace(self, values=value, prefix=f"{self.prefix}{key}.")

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self._get(key, default)
        if not _is_number(value) or value != int(value) or value < least:
            self.malformed(key, f"a whole number, at least {least}")
        if value > (most := _MOST.get(key, 2**31 - 1)):
            self.malformed(key, f"at most {most:,}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if not _is_number(value) or (key in self and value <= 0):
            self.malformed(key, "a positive number")
        return float(value)

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        value = self._get(key, None)
        if not isinstance(value, list) or len(value) != length or not all(_is_number(x) and x > 0 for x in value):
            self.malformed(key, f"a list of {length} positive numbers")
        return tuple(map(float, value))

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            self.malformed(key, "true or false")
        return bool(value)

    def choice(self, key: str, default: Choice, *others: Choice) -> Choice:
        """The value, which must be one that llmc implements."""
        value = self._get(key, default) if key in self else default
        if value not in (default, *others):
            known = ", ".join(json.dumps(known) for known in (default, *others))
            self.refuse(key, f"It implements {known}.")
        return value

    def refuse(self, key: str, remedy: str = "Running without it would give wrong answers.") -> NoReturn:
        raise LlmcError(f"{self.source}: llmc does not implement {self._show(key)}. {remedy}")

    def malformed(self, key: str, expected: str) -> NoReturn:
        raise LlmcError(f"{self.source}: {self._show(key)}, but it should be {expected}. Correct the file.")

    def _show(self, key: str) -> str:
        text = json.dumps(self.values.get(key))
        return f"{self.prefix}{key} = {text if len(text) <= 60 else text[:57] + '...'}"

    def _get(self, key: str, default: Any) -> Any:
        if key in self:
            return self.values[key]
        if default is None:
            raise LlmcError(f"{self.source} has no {self.prefix}{key}. Restore it from the original checkpoint.")
        return default


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max
