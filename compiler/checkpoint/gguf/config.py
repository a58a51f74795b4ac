"""A GGUF file's keys, as the config.json that they were made from."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from llmc.compiler.checkpoint.gguf.file import Entry
from llmc.compiler.checkpoint.gguf.tensors import read_floats
from llmc.compiler.families.settings import Settings
from llmc.errors import LlmcError

Config = dict[str, Any]
Entries = Mapping[str, Entry]

# config.json's name for each of the keys that need no more than that.
_RENAMED = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.causal": "is_causal",
    "attention.scale": "attention_multiplier",
    "attention.clamp_kqv": "clip_qkv",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_YARN = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
    "yarn_attn_factor": "attn_factor",
}
_OLLAMA_KEYS = ("rope.global.freq_base", "vision.block_count")  # llama.cpp neither writes nor reads them


def _present(keys: Settings, names: Mapping[str, str], prefix: str = "") -> Config:
    return {new: _single(keys.values[prefix + old]) for old, new in names.items() if prefix + old in keys}


def _single(value: Any) -> Any:
    """Some converters list a size for each layer, though all are alike."""
    return value[0] if isinstance(value, list) and value and value.count(value[0]) == len(value) else value


def _rope(keys: Settings, tensors: Entries) -> Config:
    rope: Config = {"rope_theta": keys.number("rope.freq_base", 10000.0)}
    kind = keys.choice("rope.scaling.type", "linear", "none", "yarn", "longrope")
    factor = keys.values.get("rope.scaling.factor") or keys.values.get("rope.scale_linear")
    magnitude = keys.number("rope.scaling.attn_factor", 1.0)
    short, long = (
        tensors.get("rope_freqs.weight") or tensors.get(f"rope_factors_{n}.weight") for n in ("short", "long")
    )
    if short and long:  # a divisor for each pair, which is all that is left of Llama 3's settings
        if factor not in (None, 1):
            keys.refuse("rope.scaling.factor", "The file has a divisor for each RoPE frequency too.")
        trained = keys.count("context_length")
        original = trained if short == long else keys.count("rope.scaling.original_context_length", trained)
        rope |= {"short_factor": read_floats(short).tolist(), "long_factor": read_floats(long).tolist()}
        return rope | {
            "rope_type": "longrope",
            "attention_factor": magnitude,
            _YARN["original_context_length"]: original,
        }
    if magnitude != 1:
        keys.refuse("rope.scaling.attn_factor")
    if kind == "yarn":
        keys.choice("rope.scaling.yarn_ext_factor", 1.0)
        if weight := keys.values.get("rope.scaling.yarn_log_multiplier"):
            rope |= {"mscale": 1.0, "mscale_all_dim": weight}
        return rope | {"rope_type": "yarn"} | _present(keys, _YARN, "rope.scaling.")
    return rope | ({"rope_type": "linear", "factor": factor} if kind == "linear" and factor else {})


def _layer_types(keys: Settings, config: Config, key: str, marked: str) -> Config:
    """From a list that has `true` for each layer of the kind `marked`."""
    if not isinstance(marks := keys.values.get(key), list):
        return {}
    return {"layer_types": [marked if mark else "full_attention" for mark in marks[: config["num_hidden_layers"]]]}


def _llama(keys: Settings, config: Config, tensors: Entries) -> Config:
    """Mistral's files are Llama's, and do not have its window."""
    return {"model_type": "mixtral" if config.get("num_local_experts") else "llama"}


def _mistral3(keys: Settings, config: Config, tensors: Entries) -> Config:
    beta = _present(keys, {"attention.temperature_scale": "llama_4_scaling_beta"})
    original = _present(keys, {"original_context_length": _YARN["original_context_length"]}, "rope.scaling.")
    return {"rope_parameters": config["rope_parameters"] | beta | original}


def _phi3(keys: Settings, config: Config, tensors: Entries) -> Config:
    return {"original_max_position_embeddings": config["rope_parameters"].get(_YARN["original_context_length"])}


def _qwen3_moe(keys: Settings, config: Config, tensors: Entries) -> Config:
    return {"norm_topk_prob": True}


def _qwen3_5(keys: Settings, config: Config, tensors: Entries) -> Config:
    value_dim = keys.count("ssm.inner_size") // keys.count("ssm.time_step_rank")
    types = _layer_types(keys, config, "attention.recurrent_layers", "linear_attention")
    return {"linear_value_head_dim": value_dim, **types}


def _gpt_oss(keys: Settings, config: Config, tensors: Entries) -> Config:
    rope = config["rope_parameters"]
    rope = {"truncate": False, **rope} if rope.get("rope_type") == "yarn" else rope
    return {"intermediate_size": keys.count("expert_feed_forward_length"), "rope_parameters": rope}


def _gemma2(keys: Settings, config: Config, tensors: Entries, largest: int = 46) -> Config:
    """The file does not say how scores are scaled. All but the 27B, with `largest` layers, go by the heads' size."""
    by_width = keys.count("embedding_length") // keys.count("attention.head_count")
    return {"query_pre_attn_scalar": by_width if config["num_hidden_layers"] == largest else config.get("head_dim")}


def _gemma_ropes(keys: Settings, config: Config, full: Config) -> Config:
    sliding = {"rope_theta": keys.number("rope.freq_base_swa", 10000.0)}
    types = _layer_types(keys, config, "attention.sliding_window_pattern", "sliding_attention")
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}, **types}


def _gemma3(keys: Settings, config: Config, tensors: Entries) -> Config:
    period = keys.values.get("attention.sliding_window_pattern")
    fields = _gemma2(keys, config, tensors, 62) | _gemma_ropes(keys, config, config["rope_parameters"])
    return fields | ({"sliding_window_pattern": period} if isinstance(period, int) else {})


def _gemma4(keys: Settings, config: Config, tensors: Entries) -> Config:
    """A RoPE divisor of 1e30 stops a pair from turning. Some sizes are listed for each layer."""
    divisors = config["rope_parameters"].get("short_factor") or [1]
    full = {"rope_type": "proportional", "rope_theta": config["rope_parameters"]["rope_theta"]}
    fields = _gemma_ropes(keys, config, full | {"partial_rotary_factor": divisors.count(1) / len(divisors)})
    layers = range(config["num_hidden_layers"])
    if len(types := fields.get("layer_types", ())) != len(layers):
        keys.malformed("attention.sliding_window_pattern", "a list with an entry for each layer")
    widths, kv_heads = (_by_layer(keys, key, len(layers)) for key in ("feed_forward_length", "attention.head_count_kv"))
    sizes = [keys.count("attention.key_length" + "_swa" * (kind == "sliding_attention")) for kind in types]
    return fields | {
        "head_dim": sizes[0],
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {str(n): {"head_dim": sizes[n], "num_key_value_heads": kv_heads[n]} for n in layers},
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": keys.count("attention.shared_kv_layers", 0, least=0),
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", 0, least=0),
        "attention_k_eq_v": f"blk.{[*types, 'full_attention'].index('full_attention')}.attn_v.weight" not in tensors,
        "enable_moe_block": bool(config.get("num_local_experts")),
        "top_k_experts": config.get("num_experts_per_tok"),
    }


def _by_layer(keys: Settings, key: str, layers: int) -> list[Any]:
    values = keys.values.get(key)
    if isinstance(values, list) and len(values) != layers:
        keys.malformed(key, "a number, or a list with one for each layer")
    return values if isinstance(values, list) else [keys.count(key)] * layers


class GgufFamily(NamedTuple):
    model_type: str
    differences: Callable[[Settings, Config, Entries], Config] | None = None
    adjacent_pairs: bool = False  # the converter has reordered queries and keys, so that RoPE turns neighbours
    names: Mapping[str, str] = {}  # of a layer's tensors, where they are not the usual ones


_NORM_AFTER_ATTENTION = {"mlp_norm": "post_attention_norm"}
# By general.architecture.
FAMILIES = {
    "llama": GgufFamily("llama", _llama, adjacent_pairs=True),
    "mistral3": GgufFamily("ministral3", _mistral3, adjacent_pairs=True),
    "smollm3": GgufFamily("smollm3", adjacent_pairs=True),
    "granite": GgufFamily("granite", adjacent_pairs=True),
    "granitemoe": GgufFamily("granitemoe", adjacent_pairs=True),
    "phi3": GgufFamily("phi3", _phi3),
    "qwen2": GgufFamily("qwen2"),
    "qwen2moe": GgufFamily("qwen2_moe"),
    "qwen3": GgufFamily("qwen3"),
    "qwen3moe": GgufFamily("qwen3_moe", _qwen3_moe),
    "qwen35": GgufFamily("qwen3_5_text", _qwen3_5, names=_NORM_AFTER_ATTENTION),
    "qwen35moe": GgufFamily("qwen3_5_moe_text", _qwen3_5, names=_NORM_AFTER_ATTENTION),
    "gemma2": GgufFamily("gemma2", _gemma2),
    "gemma3": GgufFamily("gemma3_text", _gemma3),
    "gemma4": GgufFamily("gemma4_text", _gemma4),
    "gpt-oss": GgufFamily("gpt_oss", _gpt_oss, names=_NORM_AFTER_ATTENTION),
}


def find_family(values: Mapping[str, Any], source: object) -> GgufFamily:
    if (kind := values.get("general.type", "model")) != "model":
        raise LlmcError(f"{source} is not a model: its general.type is {kind!r:.40}. Give the model's own file.")
    if not isinstance(name := values.get("general.architecture"), str) or name not in FAMILIES:
        raise LlmcError(f"{source}: llmc does not read GGUF files of {name!r:.40}. It reads {', '.join(FAMILIES)}.")
    return FAMILIES[name]


def read_config(values: Mapping[str, Any], tensors: Entries, source: object) -> Config:
    family, prefix = find_family(values, source), f"{values['general.architecture']}."
    keys = Settings(
        {key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}, source, prefix
    )
    if "token_embd.weight" not in tensors:
        raise LlmcError(f"{source} has no tensor token_embd.weight, so it is not a whole model.")
    if any(key in keys for key in _OLLAMA_KEYS):
        raise LlmcError(
            f"{source} is from Ollama's own converter, which leaves out some of the model's settings. "
            "Give a GGUF file that llama.cpp converted, or the Hugging Face checkpoint."
        )
    if keys.values.get("pooling_type") not in (None, 0):
        keys.refuse("pooling_type", "Give an embedding model's Hugging Face checkpoint.")
    stored = len({match[0] for name in tensors if (match := re.match(r"blk\.\d+\.", name))})
    if keys.count("block_count") != stored:
        keys.malformed("block_count", f"the number of layers that the file has, {stored}")
    config = {key: value for key, value in _present(keys, _RENAMED).items() if value or isinstance(value, bool)} | {
        "model_type": family.model_type,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "num_hidden_layers": stored - keys.count("nextn_predict_layers", 0, least=0),
        "tie_word_embeddings": "output.weight" not in tensors,
        "sliding_window": keys.values.get("attention.sliding_window") or None,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "rope_parameters": _rope(keys, tensors),
    }
    heads = keys.count("attention.head_count")
    config.setdefault("num_key_value_heads", heads)
    head_dim = config["head_dim"] = keys.count("attention.key_length", keys.count("embedding_length") // heads)
    keys.choice("attention.value_length", head_dim)
    if (dims := keys.count("rope.dimension_count", head_dim)) != head_dim:
        config["partial_rotary_factor"] = (dims + 0.5) / head_dim  # the family rounds the product down
    else:
        config["partial_rotary_factor"] = 1.0
    return config | (family.differences(keys, config, tensors) if family.differences else {})
