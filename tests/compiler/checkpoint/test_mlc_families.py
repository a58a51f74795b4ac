"""The families whose names or config keys MLC-LLM changes. Each folder has only what MLC's config class keeps."""

import json

import pytest
import torch

from llmc.compiler.convert.weights import convert_weight
from llmc.compiler.gen_config.config import gen_config
from tests import foreign, tiny

KEPT = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPE = {key: tiny.SHAPE[key] for key in (*KEPT, "num_key_value_heads")} | {"head_dim": 32, "rms_norm_eps": 1e-6}
SHAPE |= {"context_window_size": 4096}


def own_layout(model_type, **shape):
    model = tiny.tiny_model(model_type, **shape)
    return model.config.to_dict(), foreign.state_of(model)


def mistral():
    config, tensors = own = own_layout("mistral", sliding_window=24, rope_theta=5e4)
    tensors = dict(tensors)
    foreign.fuse(tensors, ("q_proj", "k_proj", "v_proj"), "qkv_proj")
    foreign.fuse(tensors, ("gate_proj", "up_proj"), "gate_up_proj")
    sizes = {"context_window_size": -1, "sliding_window_size": config["sliding_window"]}
    return own, {"model_config": SHAPE | sizes | {"position_embedding_base": 5e4}, **sizes}, tensors


def phi3():
    own = own_layout("phi3", rms_norm_eps=1e-6)
    names = {"model.embed_tokens": "transformer.embd", "model.layers": "transformer.h", "model.": "transformer."}
    names |= {"input_layernorm": "ln", "self_attn": "mixer", "o_proj": "out_proj"}
    inner = SHAPE | {"max_position_embeddings": 4096, "original_max_position_embeddings": 0, "rope_scaling": None}
    return own, {"model_config": inner | {"position_embedding_base": 10000}}, foreign.renamed(own[1], names)


def internlm2():
    model = tiny.tiny_model(rope_theta=1e6)
    own, tensors = foreign.as_internlm2(model), foreign.state_of(model)
    foreign.fuse(tensors, ("q_proj", "k_proj", "v_proj"), "wqkv")
    tensors = own[1] | {name.replace("self_attn", "attention"): tensors[name] for name in tensors if "wqkv" in name}
    foreign.fuse(tensors, ("w1", "w3"), "gate_up_proj")
    own[0]["rope_scaling"] = None  # MLC's config does not record it
    return own, {"model_config": SHAPE | {"bias": False, "rope_theta": 1e6}}, tensors


def chatglm():
    own = foreign.as_chatglm(tiny.tiny_model("glm", head_dim=32))
    inner = {
        key: value for key, value in own[0].items() if key not in ("padded_vocab_size", "seq_length", "rope_ratio")
    }
    inner |= {"vocab_size": 512, "context_window_size": 8192}
    return own, {"model_config": inner}, foreign.renamed(own[1], {".word_embeddings": ""})


def gpt2():
    own = own_layout("gpt2", intermediate_size=512, max_position_embeddings=256)
    inner = {key: own[0][key] for key in ("vocab_size", "n_embd", "n_layer", "n_head", "layer_norm_epsilon")}
    tensors = {name: tensor.T if ".c_" in name and tensor.ndim == 2 else tensor for name, tensor in own[1].items()}
    return own, {"model_config": inner | {"n_inner": -1, "context_window_size": 256}}, tensors


def gemma3():
    """From 4B up the checkpoint states no theta, and MLC has filled in Llama's."""
    _, tensors = own_layout("gemma3_text", head_dim=32, tie_word_embeddings=True)
    scaling = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    config = {"model_type": "gemma3", "text_config": SHAPE | scaling | {"sliding_window": 24}}
    own = config, {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    tensors = {name: tensor + 1 if "norm" in name else tensor for name, tensor in own[1].items()}
    foreign.fuse(tensors, ("gate_proj", "up_proj"), "gate_up_proj")
    text = SHAPE | {"position_embedding_base": 10000, "sliding_window_size": 24, "kwargs": scaling}
    return own, {"model_config": {"text_config": text}}, tensors


@pytest.mark.parametrize("family", [mistral, phi3, internlm2, chatglm, gpt2, gemma3])
def test_the_folder_converts_as_its_checkpoint_does(tmp_path, family):
    from tvm.contrib import tvmjs

    own, config, tensors = family()
    checkpoint, folder = foreign.save(tmp_path / "checkpoint", *own), tmp_path / "mlc"
    arrays = {name: tensor.to(torch.float32).contiguous().numpy() for name, tensor in tensors.items()}
    tvmjs.dump_tensor_cache(arrays, str(folder), encode_format="raw", show_progress=False)
    config |= {"model_type": family.__name__, "quantization": "q0f32"}
    (folder / "mlc-chat-config.json").write_text(json.dumps(config))
    results = []
    for source in (checkpoint, folder):
        convert_weight(str(source), source / "out", "q0f32")
        architecture = gen_config(str(source), source / "out", None).architecture
        results.append((architecture, (source / "out/weights.safetensors").read_bytes()))
    assert results[0][0] == results[1][0] and results[0][1] == results[1][1]
