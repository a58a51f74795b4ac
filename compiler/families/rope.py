"""Reads RoPE settings, in each of their spellings, into a divisor for each frequency."""

import logging
import math
from dataclasses import replace

from llmc.compiler.families.settings import Settings
from llmc.errors import LlmcError
from llmc.rope import Rope

log = logging.getLogger(__name__)

_COMMON_KEYS = {"type", "rope_type", "rope_theta", "partial_rotary_factor", "factor", "finetuned"}
_COMMON_KEYS |= {"original_max_position_embeddings", "max_position_embeddings"}
_KEYS = {
    "default": set(),
    "linear": set(),
    "proportional": set(),
    "dynamic": set(),
    "llama3": {"low_freq_factor", "high_freq_factor"},
    "yarn": {"attn_factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"},
    "longrope": {"attention_factor", "short_factor", "long_factor"},
}


def rope_section(config: Settings, *without: str) -> Settings:
    """`without` are keys that the family deals with itself."""
    rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    return replace(rope, values={key: value for key, value in rope.values.items() if key not in without})


def default_context(config: Settings, key: str) -> int:
    """The longest context at which one fixed set of frequencies is exactly the model's."""
    rope = rope_section(config)
    return _original_context(config, rope) if "long_factor" in rope else config.count(key)


def read_rope(config: Settings, head_dim: int, context: int, rope: Settings | None = None) -> Rope:
    rope = rope or rope_section(config)
    theta = rope.number("rope_theta", config.number("rope_theta", 10000.0))
    dims = int(head_dim * rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0)))
    plain = Rope(dims=dims, theta=theta)
    kind = rope.choice("rope_type" if "rope_type" in rope else "type", *_KEYS, "su")
    if kind == "su" or (kind == "yarn" and "long_factor" in rope):  # Phi-3's earlier names
        kind = "longrope"
    for key in rope.values:
        if key in rope and key not in _COMMON_KEYS | _KEYS[kind]:
            rope.refuse(key)

    divisors: tuple[float, ...] = ()
    magnitude, longest = 1.0, 0
    if kind == "proportional":  # the pairs span the whole head, and only the first of them turn
        divisors = (rope.number("factor"),) * (head_dim // 2) if "factor" in rope else ()
        return Rope(dims=head_dim, theta=theta, divisors=divisors, still_pairs=head_dim // 2 - dims // 2)
    if kind == "linear":
        divisors = (rope.number("factor"),) * (dims // 2)
    elif kind == "dynamic" and context > (longest := config.count("max_position_embeddings")):
        # Up to the trained length it changes nothing. Past that it would change keys that are already cached.
        raise LlmcError(f"llmc implements dynamic RoPE up to {longest} tokens. Lower --context-window-size to that.")
    elif kind == "llama3":
        divisors = _llama3(plain, rope, _original_context(config, rope))
    elif kind == "yarn":
        divisors, magnitude = _yarn(plain, config, rope)
    elif kind == "longrope":
        divisors, magnitude = _longrope(plain, config, rope, context)
        longest = original if context <= (original := _original_context(config, rope)) else 0
    return Rope(dims=dims, theta=theta, divisors=divisors, magnitude=magnitude, longest_context=longest)


def yarn_score_factor(config: Settings) -> float:
    """What DeepSeek's attention multiplies its scores by, if RoPE is scaled."""
    rope = rope_section(config)
    if not rope.values.get("mscale_all_dim"):
        return 1.0
    return _yarn_gain(_stretch(config, rope), rope.number("mscale_all_dim")) ** 2


def _yarn_gain(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _original_context(config: Settings, rope: Settings) -> int:
    key = "original_max_position_embeddings"
    return config.count(key, rope.count(key, config.count("max_position_embeddings")))


def _stretch(config: Settings, rope: Settings) -> float:
    return rope.number("factor", config.count("max_position_embeddings") / _original_context(config, rope))


def _blend(factor: float, stretched: float) -> float:
    """The divisor of a frequency that is `stretched` (cut to 0..1) of the way to being divided by `factor`."""
    share = min(max(stretched, 0.0), 1.0)
    return 1 / (share / factor + 1 - share)


def _llama3(plain: Rope, rope: Settings, original: int) -> tuple[float, ...]:
    factor, low, high = rope.number("factor"), rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = (original * frequency / math.tau for frequency in plain.frequencies())
    return tuple(_blend(factor, (high - count) / max(high - low, 1e-9)) for count in turns)


def _yarn(plain: Rope, config: Settings, rope: Settings) -> tuple[tuple[float, ...], float]:
    factor, original = _stretch(config, rope), _original_context(config, rope)
    if rope.number("attn_factor", 1.0) != 1:
        log.warning("Note: the config's attn_factor for YaRN is not applied. transformers and llama.cpp ignore it too.")

    def pair_making(turns: float) -> float:
        return plain.dims / 2 * math.log(original / (turns * math.tau), plain.theta)

    first, last = pair_making(rope.number("beta_fast", 32)), pair_making(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, plain.dims - 1)
    divisors = tuple(_blend(factor, (pair - first) / (last - first or 0.001)) for pair in range(plain.dims // 2))
    magnitude = _yarn_gain(factor, 1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        magnitude = _yarn_gain(factor, rope.number("mscale")) / _yarn_gain(factor, rope.number("mscale_all_dim"))
    return divisors, rope.number("attention_factor", magnitude)


def _longrope(plain: Rope, config: Settings, rope: Settings, context: int) -> tuple[tuple[float, ...], float]:
    original = _original_context(config, rope)
    if context > original:
        log.warning(f"Note: with a context over {original} tokens, short prompts use the long RoPE factors too.")
    divisors = rope.numbers("long_factor" if context > original else "short_factor", plain.dims // 2)
    magnitude = math.sqrt(1 + math.log(max(_stretch(config, rope), 1), max(original, 2)))
    return divisors, rope.number("attention_factor", magnitude)
