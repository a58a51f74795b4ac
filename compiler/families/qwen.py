"""Qwen1.5, 2 and 2.5, which have a bias on queries, keys and values, and Qwen3, which norms queries and keys."""

from llmc.architecture import Architecture
from llmc.compiler.families import llama
from llmc.compiler.families.family import Family
from llmc.compiler.families.settings import Settings

_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}


def _windows(config: Settings) -> tuple[int, ...]:
    if not config.flag("use_sliding_window", False):
        return ()
    return llama.read_windows(config, lambda layer: layer >= config.count("max_window_layers", 28, least=0))


def _read_qwen2(config: Settings, context: int) -> Architecture:
    return llama.read_llama_like(config, context, qkv_bias=True, windows=_windows(config))


def _read_qwen3(config: Settings, context: int) -> Architecture:
    bias = config.flag("attention_bias", False)
    return llama.read_llama_like(config, context, qk_norm=True, qkv_bias=bias, out_bias=bias, windows=_windows(config))


QWEN2 = Family(_read_qwen2, llama.WEIGHTS, _DEFAULTS)
QWEN3 = Family(_read_qwen3, llama.WEIGHTS, _DEFAULTS | {"head_dim": 128})
