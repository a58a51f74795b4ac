"""GGUF files of tiny transformers models, with the changes that llama.cpp's converter makes to their tensors."""

import json
import re

import gguf
import numpy as np
import torch

from llmc.quantization.ggml import BLOCK_TYPES
from tests import foreign, gemma4, hybrids, tiny
from tests.compiler.families import test_families

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 1e4}
LLAMA3["original_max_position_embeddings"] = 32
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024, "rope_theta": 1e4}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.5] * 6, "long_factor": [4.0] * 12, "rope_theta": 1e4}
GEMMA = {"sliding_window": 24, "head_dim": 64, "query_pre_attn_scalar": 64, "tie_word_embeddings": True}


def _shape(case, *without):
    return {key: value for key, value in test_families.CASES[case][1].items() if key not in without}


# GGUF's name for the family, transformers' name, and its config.
CASES = {
    "llama3": ("llama", "llama", {"rope_parameters": LLAMA3, "attention_bias": True}),
    "mistral": ("llama", "mistral", {"sliding_window": None}),
    "mixtral": ("llama", "mixtral", _shape("mixtral", "sliding_window")),
    "ministral3": (
        "mistral3",
        "ministral3",
        {"head_dim": 32, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "smollm3": ("smollm3", "smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", "granite", _shape("granite")),
    "granitemoe": ("granitemoe", "granitemoe", _shape("granitemoe")),
    "phi3": (
        "phi3",
        "phi3",
        {"rope_parameters": LONG | {"partial_rotary_factor": 0.75}, "original_max_position_embeddings": 512},
    ),
    "qwen2": ("qwen2", "qwen2", {"rope_parameters": YARN}),
    "qwen2_moe": ("qwen2moe", "qwen2_moe", _shape("qwen2_moe", "mlp_only_layers")),
    "qwen3": ("qwen3", "qwen3", _shape("qwen3")),
    "qwen3_moe": ("qwen3moe", "qwen3_moe", _shape("qwen3_moe")),
    "qwen3_5": ("qwen35", "qwen3_5_text", hybrids.QWEN3_5 | {"linear_value_head_dim": 32}),
    "qwen3_5_moe": (
        "qwen35moe",
        "qwen3_5_moe_text",
        hybrids.QWEN3_5 | hybrids.QWEN_EXPERTS | {"linear_value_head_dim": 32},
    ),
    "gemma2": ("gemma2", "gemma2", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3", "gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": test_families.GEMMA3_ROPE}),
    "gemma4": ("gemma4", "gemma4_text", gemma4.SMALL),
    "gemma4_moe": ("gemma4", "gemma4_text", gemma4.LARGE | gemma4.EXPERTS),
    "gpt_oss": (
        "gpt-oss",
        "gpt_oss",
        _shape("gpt_oss", "swiglu_limit") | {"rope_parameters": YARN | {"truncate": True}},
    ),
}
_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "sliding_window": "attention.sliding_window",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_ROPE_KEYS = {
    "rope_theta": "rope.freq_base",
    "llama_4_scaling_beta": "attention.temperature_scale",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "truncate": "rope.scaling.yarn_truncate",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
}


def keys_of(model, family):
    config = model.config.to_dict()
    keys = {new: config[old] for old, new in _KEYS.items() if config.get(old)}
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    keys |= {new: rope[old] for old, new in _ROPE_KEYS.items() if old in rope}
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if family == "gemma4":
        keys |= _gemma4_keys(model)
    elif "partial_rotary_factor" in rope:
        keys["rope.dimension_count"] = 2 * len(model.model.rotary_emb.inv_freq)
    if family == "phi3":
        keys["rope.scaling.attn_factor"] = model.model.rotary_emb.attention_scaling
    elif family == "gemma3":
        keys["rope.freq_base_swa"] = config["rope_parameters"]["sliding_attention"]["rope_theta"]
    elif family == "gpt-oss":
        keys["expert_feed_forward_length"] = config["intermediate_size"]
    elif family.startswith("qwen35"):
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        keys["attention.recurrent_layers"] = [kind == "linear_attention" for kind in config["layer_types"]]
    return {f"{family}.{key}": value for key, value in keys.items()}


def _gemma4_keys(model):
    config, layers = model.config, model.model.layers
    full, sliding = (config.per_layer_config[f"{kind}_attention"] for kind in ("full", "sliding"))
    return {
        "attention.key_length": full.head_dim,
        "attention.key_length_swa": sliding.head_dim,
        "attention.head_count_kv": [config.per_layer_config[kind].num_key_value_heads for kind in config.layer_types],
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "feed_forward_length": [layer.mlp.up_proj.out_features for layer in layers],
        "rope.freq_base_swa": config.rope_parameters["sliding_attention"]["rope_theta"],
    }


def _value_heads_tiled(name, tensor, config):
    def tiled(values, axis=0):
        parts = values.unflatten(
            axis, (config.linear_num_key_heads, config.linear_num_value_heads // config.linear_num_key_heads, -1)
        )
        return parts.transpose(axis, axis + 1).flatten(axis, axis + 2)

    if "conv1d" in name or "in_proj_qkv" in name:
        keys, tensor = 2 * config.linear_num_key_heads * config.linear_key_head_dim, tensor.squeeze()
        return torch.cat([tensor[:keys], tiled(tensor[keys:])])
    return tensor if "norm" in name else tiled(-tensor.exp() if "A_log" in name else tensor, int("out_proj" in name))


def tensors_of(model, family):
    config, tensors = model.config, {}
    arch = next(arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    for name, tensor in foreign.state_of(model).items():
        if family in ("llama", "mistral3", "smollm3", "granite", "granitemoe") and re.search("[qk]_proj", name):
            heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
            tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        if "linear_attn" in name:
            tensor = _value_heads_tiled(name, tensor, config)
        elif family.startswith(("gemma2", "gemma3", "qwen35")) and name.endswith("norm.weight"):
            tensor = tensor + 1
        block, last = f"blk.{name.split('.')[2]}" if ".layers." in name else "", "bias" if "bias" in name else "weight"
        if ".experts." in name:
            tensor = tensor.mT if family == "gpt-oss" and last == "weight" else tensor
            halves = (tensor[:, 0::2], tensor[:, 1::2]) if family == "gpt-oss" else tensor.chunk(2, 1)
            parts = zip(("gate", "up"), halves, strict=True) if "gate_up" in name else [("down", tensor)]
            tensors |= {f"{block}.ffn_{kind}_exps.{last}": part for kind, part in parts}
        elif odd := re.search(
            r"sinks|dt_bias|A_log|(mlp\.gate|router)\.(\w*scale)?|shared_expert_gate|layer_scalar", name
        ):
            own = {"sinks": "attn_sinks.weight", "dt_bias": "ssm_dt.bias", "A_log": "ssm_a"}
            own |= {"shared_expert_gate": "ffn_gate_inp_shexp.weight", "layer_scalar": "layer_output_scale.weight"}
            own |= {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}
            tensors[f"{block}.{own.get(odd[0], f'ffn_gate_inp.{last}')}"] = torch.atleast_1d(tensor.squeeze())
        else:
            tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = tensor
    rope = config.rope_parameters
    if rope.get("rope_type") == "llama3":
        scaled = model.model.rotary_emb.inv_freq
        tensors["rope_freqs.weight"] = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled
    elif family == "gemma4":
        tensors["rope_freqs.weight"] = torch.where(model.model.rotary_emb.full_attention_inv_freq > 0, 1.0, 1e30)
    elif "long_factor" in rope:
        tensors |= {f"rope_factors_{kind}.weight": torch.tensor(rope[f"{kind}_factor"]) for kind in ("short", "long")}
    return {name: tensor.contiguous().numpy() for name, tensor in tensors.items()}


def tokenizer_keys():
    model = json.loads(tiny._tokenizer_json())["model"]
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": sorted(model["vocab"], key=model["vocab"].get)}
    keys |= {"merges": [" ".join(merge) for merge in model["merges"]], "bos_token_id": 1, "eos_token_id": 2}
    keys["token_type"] = [3 if token in tiny.SPECIAL_TOKENS else 1 for token in keys["tokens"]]
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {
        "tokenizer.chat_template": tiny.CHAT_TEMPLATE
    }


def write(path, family, keys, tensors, **options):
    """A tensor is an array, or the bytes of its blocks and the name of their type. `options` are GGUFWriter's."""
    writer = gguf.GGUFWriter(path, family, **options)
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        values, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, values, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save(path, model, family="llama", keys=None, tensors=None, **options):
    """`keys` and `tensors` replace the model's own. The value `...` removes one."""
    keys, tensors = (
        keys_of(model, family) | tokenizer_keys() | (keys or {}),
        tensors_of(model, family) | (tensors or {}),
    )
    kept = ({name: value for name, value in part.items() if value is not ...} for part in (keys, tensors))
    return write(path, family, *kept, **options)


# Where each type has its float16 numbers, if not only at the start.
_HALVES = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,)} | dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2))


def random_blocks(kind, shape, rng, deviation=0.05):
    """Random bytes, but for scales that give weights of about that size. Gives them, and what gguf makes of them."""
    number = gguf.GGMLQuantizationType[kind]
    count = int(np.prod(shape)) // gguf.GGML_QUANT_SIZES[number][0]
    blocks = rng.integers(0, 256, (count, BLOCK_TYPES[kind].block_bytes), np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = 127 + round(np.log2(deviation / 3)) + rng.integers(-1, 2, count)
    else:
        sizes, places = rng.uniform(0.5, 1.5, (count, 1)), _HALVES.get(kind, (0,))
        # The second number centres the codes.
        ratios = (1, (2 ** BLOCK_TYPES[kind].format.bits - 1) / 2 * (1 if "K" in kind else -1))
        for _ in range(2):
            for at, ratio in zip(places, ratios, strict=False):
                blocks[:, at : at + 2] = (sizes * ratio).astype("<f2").view(np.uint8)
            sizes *= deviation / gguf.dequantize(blocks, number).std()
    blocks = blocks.reshape(*shape[:-1], -1)
    return (blocks, kind), gguf.dequantize(blocks, number)
