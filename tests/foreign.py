"""Checkpoints that transformers does not write: other makers' layouts and packings, made from a transformers model."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from llmc.compiler.convert.weights import convert_weight
from llmc.compiler.gen_config.config import gen_config
from tests import tiny
from tests.conftest import Built


def built_from(build, checkpoint, quantization=None, *, device="cpu", shards=1, embedding_bits=None):
    """As `build` does, for a checkpoint that is already saved."""
    folder = checkpoint.with_name(f"{checkpoint.name}-llmc")
    if not build.compile_for:
        convert_weight(str(checkpoint), folder, quantization, embedding_bits)
    gen_config(str(checkpoint), folder, quantization, embedding_bits=embedding_bits)
    library = build.library(folder, device, tensor_parallel_shards=shards)
    return Built(checkpoint, folder, library, "cpu" if device == "cpu" else "cuda:" + ",".join("0" * shards))


def save(folder: Path, config: dict, tensors: dict) -> Path:
    tiny.save_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def state_of(model) -> dict:
    tensors = dict(model.state_dict())
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    return tensors


def renamed(tensors: dict, names: dict) -> dict:
    def rename(name):
        for old, new in names.items():
            name = name.replace(old, new)
        return name

    return {rename(name): tensor for name, tensor in tensors.items()}


def fuse(tensors: dict, parts: tuple, whole: str, join=torch.cat) -> None:
    for name in [name for name in tensors if parts[0] in name]:
        tensors[name.replace(parts[0], whole)] = join([tensors.pop(name.replace(parts[0], part)) for part in parts])


def as_internlm2(llama) -> tuple[dict, dict]:
    """modeling_internlm2.py views the outputs of wqkv as [KV heads, its queries + key + value, head size]."""
    config, tensors = llama.config, state_of(llama)

    def interleave(parts):
        return torch.cat([part.unflatten(0, (config.num_key_value_heads, -1)) for part in parts], 1).flatten(0, 1)

    fuse(tensors, ("q_proj", "k_proj", "v_proj"), "wqkv", interleave)
    names = {"embed_tokens": "tok_embeddings", "lm_head": "output", "self_attn": "attention", "o_proj": "wo"}
    names |= {"mlp": "feed_forward", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    names |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"}
    fields = tiny.SHAPE | {"model_type": "internlm2", "bias": config.attention_bias, "hidden_act": "silu"}
    fields |= {"rms_norm_eps": config.rms_norm_eps, "rope_theta": config.rope_parameters["rope_theta"]}
    return fields | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, renamed(tensors, names)


def as_chatglm(glm) -> tuple[dict, dict]:
    """modeling_chatglm.py splits query_key_value into all queries, keys and values, and scales theta by rope_ratio."""
    config, tensors = glm.config, state_of(glm)
    fuse(tensors, ("q_proj", "k_proj", "v_proj"), "query_key_value")
    names = {"model.embed_tokens": "transformer.embedding.word_embeddings", "lm_head": "transformer.output_layer"}
    names |= {"model.layers": "transformer.encoder.layers", "model.norm": "transformer.encoder.final_layernorm"}
    names |= {"self_attn": "self_attention", "o_proj": "dense"}
    names |= {"gate_up_proj": "dense_h_to_4h", "down_proj": "dense_4h_to_h"}
    fields = {
        "model_type": "chatglm",
        "padded_vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_layers": config.num_hidden_layers,
        "num_attention_heads": config.num_attention_heads,
        "multi_query_attention": True,
        "multi_query_group_num": config.num_key_value_heads,
        "kv_channels": config.head_dim,
        "add_qkv_bias": True,
        "layernorm_epsilon": config.rms_norm_eps,
        "rope_ratio": config.rope_parameters["rope_theta"] / 10000,
        "seq_length": config.max_position_embeddings,
    }
    return fields, renamed(tensors, names) | {"transformer.rotary_pos_emb.inv_freq": torch.ones(8)}


def snap_to_four_bits(model) -> None:
    """Put every matrix on a symmetric 4-bit grid, so that quantizing it loses nothing."""
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and not name.endswith(("bias", "conv1d.weight", "conv.conv.weight")):
            weight = parameter.data.mT if tiny.is_transposed(model, name) else parameter.data
            parts = [weight]
            if "kv_b_proj" in name:  # each head's keys are quantized transposed
                heads, key_dim = (
                    weight.unflatten(0, (model.config.num_attention_heads, -1)),
                    model.config.qk_nope_head_dim,
                )
                parts = [heads[:, :key_dim].mT, heads[:, key_dim:]]
            for part in parts:
                groups = part.unflatten(-1, (-1, 32))
                scales = 2 ** (groups.std(-1, keepdim=True) / 3).log2().round()
                codes = (groups / scales).round().clamp(-8, 7)
                codes[..., 0] = -8
                part.copy_((codes * scales).flatten(-2))


def words(codes: torch.Tensor, bits: int = 4) -> torch.Tensor:
    """Pack along the last axis into int32, the lowest bits first."""
    fields = codes.numpy().astype(np.uint32).reshape(*codes.shape[:-1], -1, 32 // bits)
    return torch.from_numpy((fields << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, np.uint32).view(np.int32))


def packing_config(method, group=32, bits=4, symmetric=False, shuffled=False, **others) -> dict:
    if method == "awq":
        return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    if method == "compressed-tensors":
        weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "strategy": "group", "group_size": group}
        groups = {"group_0": {"targets": ["Linear"], "weights": weights | {"actorder": "group" if shuffled else None}}}
        return {"quant_method": method, "format": "pack-quantized", "config_groups": groups, "ignore": ["lm_head"]}
    fields = {"bits": bits, "group_size": group, "sym": symmetric, "desc_act": shuffled}
    return {"quant_method": "gptq", "checkpoint_format": method, **fields, **others}


def one_by_one(tensors: dict) -> dict:
    """With a view for each expert's matrices, in place of the fused ones."""
    apart = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in sorted(tensors.keys() - apart.keys()):
        module, _, last = name.rpartition(".")
        kinds = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
        for expert, matrix in enumerate(tensors[name]):
            parts = zip(kinds, matrix.chunk(len(kinds)), strict=True)
            apart |= {f"{module}.{expert}.{kind}.weight": part for kind, part in parts}
    return apart


def packed(model, method, group=32, bits=4, symmetric=False, shuffled=False, **others) -> tuple[dict, dict]:
    """Round `model`'s layers in place, and give the config and tensors of its checkpoint in `method`."""
    tensors, top = one_by_one(state_of(model)), 2**bits - 1
    for name in [name.removesuffix(".weight") for name in tensors if name.endswith(("_proj.weight", "_mqa.weight"))]:
        weight, expert = tensors[f"{name}.weight"], int(name.split(".")[5]) + 1 if ".experts." in name else 0
        rows, columns = weight.shape
        size = columns if group == -1 else group
        # Matrices with the same input get the same order, as they do from GPTQ.
        random = torch.Generator().manual_seed(
            columns + int(name.split(".")[2]) + 7 * ("o_" in name) + 3 * ("mlp" in name) + 1000 * expert
        )
        index = (torch.randperm(columns, generator=random) if shuffled else torch.arange(columns)) // size
        shape, middle = (rows, columns // size), 2 ** (bits - 1)
        scales = (weight.std() * (4 + 2 * torch.rand(shape, generator=random)) / top).half()
        zeros = middle + torch.randint(-2, 3, shape, generator=random) * (not symmetric)
        codes = (weight / scales[:, index] + zeros[:, index]).round().clamp(0, top)
        weight.copy_((codes - zeros[:, index]) * scales[:, index])
        if method == "awq":
            order = (torch.arange(0, rows, 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
            parts = {"qweight": words(codes[order].T), "qzeros": words(zeros[order].T), "scales": scales.T}
        elif method == "compressed-tensors":
            parts = {"weight_packed": words(codes, bits), "weight_scale": scales}
            parts |= {"weight_shape": torch.tensor([rows, columns])} | (
                {"weight_g_idx": index.int()} if shuffled else {}
            )
            parts |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
        else:
            parts = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - int(method == "gptq"), bits)}
            parts |= {"scales": scales.T, "g_idx": index.int()}
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{last}": tensor for last, tensor in parts.items()}
    for table in (model.model.embed_tokens, model.lm_head):
        table.weight.data.copy_(table.weight.data.half())
    packing = packing_config(method, group, bits, symmetric, shuffled, **others)
    return model.config.to_dict() | {"dtype": "float16", "quantization_config": packing}, tensors
