"""A GGUF file's tensors, with what llama.cpp's converter did to them undone."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import ml_dtypes  # noqa: F401  (registers bfloat16 with numpy)
import numpy as np

from llmc.abi import MAX_EXPERTS
from llmc.architecture import Architecture, Attention
from llmc.compiler.checkpoint.gguf.file import FLOAT_TYPES, Entry
from llmc.compiler.families.family import MTP_LAYERS, FusedExperts, WeightMap
from llmc.quantization.ggml import BLOCK_TYPES, read_blocks
from llmc.quantization.importer import Tensor
from llmc.quantization.quantized import Quantized
from llmc.recurrent import GatedDeltaNet
from llmc.weight_format import FLOAT

_MODEL = {"embed": "token_embd", "norm": "output_norm", "head": "output", "embed.layers": "per_layer_token_embd"}
_MODEL |= {"embed.projection": "per_layer_model_proj", "layer_inputs.norm": "per_layer_proj_norm"}
_LAYER: dict[str, str | tuple[str, ...]] = {
    "attention_norm": "attn_norm",
    "qkv": ("attn_q", "attn_k", "attn_v"),
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "gate": "attn_q",
    "sinks": "attn_sinks",
    "out": "attn_output",
    "attention_post_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "up": ("ffn_gate", "ffn_up"),
    "down": "ffn_down",
    "mlp_post_norm": "post_ffw_norm",
    "router": "ffn_gate_inp",
    "experts.up": ("ffn_gate_exps.{}", "ffn_up_exps.{}"),
    "experts.down": "ffn_down_exps.{}",
    # Qwen3.5
    "recurrent.in": ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta"),
    "conv": "ssm_conv1d",
    "a_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "output_scale": "ssm_norm",
    "recurrent.out": "ssm_out",
    # Gemma 4
    "scale": "layer_output_scale",
    "input.gate": "inp_gate",
    "input.out": "proj",
    "input.post_norm": "post_norm",
    "router_norm": "ffn_gate_inp.scale",
    "expert_scales": "ffn_down_exps.scale",
    "experts.norm": "pre_ffw_norm_2",
    "experts.post_norm": "post_ffw_norm_2",
    "shared.post_norm": "post_ffw_norm_1",
}


def weight_map(own: WeightMap, entries: Mapping[str, Entry], architecture: Architecture) -> WeightMap:
    """`own` is that of the family's Hugging Face checkpoints. Norms have had their 1 added."""
    present, layer = {name.split(".")[2] for name in entries if re.match(r"blk\.\d+\.", name)}, dict(_LAYER)
    if "ffn_gate" not in present:
        layer["up"] = "ffn_up"
    if "ffn_gate_inp_shexp" in present:
        layer["router"] = ("ffn_gate_inp", "ffn_gate_inp_shexp")
    suffix = "_shexp" * ("ffn_up_shexp" in present)
    layer |= {"shared.up": (f"ffn_gate{suffix}", f"ffn_up{suffix}"), "shared.down": f"ffn_down{suffix}"}

    def unread(arch: Architecture) -> Iterator[str]:
        for index in (index for index in range(arch.num_layers) if arch.kv_source(index) != index):
            yield from (f"blk.{index}.attn_{name}." for name in ("k", "v", "k_norm"))

    return replace(
        own,
        model=_MODEL,
        layer_prefix="blk.{}.",
        layer=layer,
        prefixes=("",),
        foreign=("rope_freqs.", "rope_factors_"),
        left_out={f"blk.{architecture.num_layers + index}.": MTP_LAYERS for index in range(8)},
        unread=unread,
        norm_offset=0.0,
        fused=FusedExperts(),
        synonyms={},
    )


def pairs_apart(attention: Attention) -> np.ndarray:
    """The file's row for each row of `qkv`: RoPE's pair (2i, 2i + 1) moves to (i, i + dims / 2)."""
    dims, turned = attention.rope.dims if attention.rope else attention.head_dim, attention.heads + attention.kv_heads
    rows = np.arange((turned + attention.kv_heads) * attention.head_dim).reshape(-1, attention.head_dim)
    rows[:turned, :dims] = np.hstack([rows[:turned, 0:dims:2], rows[:turned, 1:dims:2]])
    return rows.ravel()


def _read(entry: Entry) -> np.ndarray | Quantized:
    if entry.type in FLOAT_TYPES:
        return entry.octets().view(FLOAT_TYPES[entry.type]).reshape(entry.shape)
    return read_blocks(entry.type, entry.octets())


def read_floats(entry: Entry) -> np.ndarray:
    values = _read(entry)
    return values.dequantized().reshape(entry.shape) if isinstance(values, Quantized) else values


def _tensor(name: str, entry: Entry) -> Tensor:
    if entry.type in BLOCK_TYPES and len(entry.shape) == 2 and "ssm_conv1d" not in name:
        return Tensor(entry.shape, functools.partial(_read, entry), BLOCK_TYPES[entry.type].format)
    return Tensor(entry.shape, functools.partial(read_floats, entry))


def _joined(module: str, rows: int, mixer: object) -> dict[str, int]:
    """The modules that some files join into this one, and the rows of each."""
    if module == "ffn_gate_up_exps":
        return dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), rows // 2)
    if module == "attn_qkv" and isinstance(mixer, Attention):
        keys = mixer.kv_heads * mixer.head_dim
        return {"attn_q": rows - 2 * keys, "attn_k": keys, "attn_v": keys}
    if module == "attn_qkv_gate" and isinstance(mixer, GatedDeltaNet):
        return {"attn_qkv": rows - mixer.values.length, "attn_gate": mixer.values.length}
    return dict.fromkeys(("ssm_beta", "ssm_alpha"), rows // 2) if module == "ssm_beta_alpha" else {}


def _apart(name: str, entry: Entry, mixer: object) -> Iterator[tuple[str, Entry]]:
    """The tensors that this one holds, with one for each expert."""
    layer, _, last = name.rpartition(".")
    layer, _, module = layer.rpartition(".")
    if module == "ffn_gate_inp_shexp" and len(entry.shape) == 1:
        entry = entry._replace(shape=(1, *entry.shape))
    each = {"": entry}
    if module.endswith("_exps") and last != "scale" and len(entry.shape) > 1 and entry.shape[0] <= MAX_EXPERTS:
        each = {f".{n}": entry.part(n, 1)._replace(shape=entry.shape[1:]) for n in range(entry.shape[0])}
    for expert, one in each.items():
        parts, start = _joined(module, one.shape[0], mixer), 0
        if sum(parts.values()) != one.shape[0] or min(parts.values()) < 1:
            yield f"{layer}.{module}{expert}.{last}" if expert else name, one
            continue
        for part, rows in parts.items():
            yield f"{layer}.{part}{expert}.{last}", one.part(start, rows)
            start += rows


def _in_checkpoint_order(module: str, tensor: Tensor, mixer: GatedDeltaNet) -> Tensor:
    """In the file, value head j has key head j % key_heads. In a checkpoint, neighbours share one."""
    heads = np.arange(mixer.heads).reshape(-1, mixer.key_heads).T.ravel()
    values = (heads[:, None] * mixer.value_dim + np.arange(mixer.value_dim)).ravel()
    channels = np.concatenate([np.arange(2 * mixer.keys.length), 2 * mixer.keys.length + values])

    def changed(change: Callable, shape: tuple[int, ...] = tensor.shape) -> Tensor:
        return tensor._replace(shape=shape, read=lambda: change(tensor.read()))

    if module == "ssm_out" and mixer.heads > mixer.key_heads:
        if tensor.format.bits and mixer.value_dim % tensor.format.group:
            return changed(lambda matrix: matrix.dequantized()[:, values])._replace(format=FLOAT)
        return changed(lambda matrix: matrix.with_columns(values) if tensor.format.bits else matrix[:, values])
    if module == "ssm_conv1d":
        return changed(lambda taps: taps[channels, None], (tensor.shape[0], 1, *tensor.shape[1:]))
    if module == "ssm_a":  # -exp(A_log)
        return changed(lambda rates: np.log(np.maximum(-rates[heads].astype(np.float64), 1e-45)))
    orders = {"attn_qkv": channels, "attn_gate": values} | dict.fromkeys(("ssm_alpha", "ssm_beta", "ssm_dt"), heads)
    return changed(lambda rows: rows[orders[module]]) if module in orders else tensor


def open_tensors(entries: Mapping[str, Entry], architecture: Architecture) -> dict[str, Tensor]:
    tensors = {}
    for whole, stored in entries.items():
        match = re.match(r"blk\.(\d+)\.", whole)
        mixer = architecture.layer(int(match[1])).mixer if match and int(match[1]) < architecture.num_layers else None
        for name, entry in _apart(whole, stored, mixer):
            tensors[name] = _tensor(name, entry)
            if isinstance(mixer, GatedDeltaNet):
                tensors[name] = _in_checkpoint_order(name.split(".")[2], tensors[name], mixer)
    return tensors
