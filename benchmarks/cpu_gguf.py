"""Makes llama.cpp's file, in Q4_0 or another TYPE, of a checkpoint of SmolLM2, or of Granite 3 with experts.

python -m benchmarks.cpu_gguf MODEL FILE [TYPE]
"""

import ctypes
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from llmc.files import read_json, replacing

# For each model_type: llama.cpp's architecture and pre-tokenizer, and the steps that the latter has in tokenizer.json.
FAMILIES = {
    "llama": (gguf.MODEL_ARCH.LLAMA, "smollm", ["Digits", "ByteLevel"]),
    "granitemoe": (gguf.MODEL_ARCH.GRANITE_MOE, "gpt-2", ["ByteLevel"]),
}


def add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if config["model_type"] == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def add_tokenizer(writer: gguf.GGUFWriter, source: Path, config: dict[str, Any]) -> None:
    spec = read_json(source / "tokenizer.json")
    _, pre_tokenizer, steps = FAMILIES[config["model_type"]]
    splitter = spec["pre_tokenizer"] or {}
    if (
        spec["model"]["type"] != "BPE"
        or [step.get("type") for step in splitter.get("pretokenizers", [splitter])] != steps
    ):
        raise SystemExit("unsupported tokenizer: only SmolLM's and Granite's byte-level BPE are handled")
    pieces = {index: text for text, index in spec["model"]["vocab"].items()}
    kinds = dict.fromkeys(pieces, gguf.TokenType.NORMAL)
    for token in spec["added_tokens"]:
        pieces[token["id"]] = token["content"]
        kinds[token["id"]] = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
    ids = range(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list([pieces.get(i, f"[PAD{i}]") for i in ids])
    writer.add_token_types([kinds.get(i, gguf.TokenType.UNUSED) for i in ids])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    if template := read_json(source / "tokenizer_config.json").get("chat_template"):
        writer.add_chat_template(template)


def add_weights(writer: gguf.GGUFWriter, source: Path, config: dict[str, Any]) -> None:
    names = gguf.get_tensor_name_map(FAMILIES[config["model_type"]][0], config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for shard in sorted(source.glob("*.safetensors")):
        for name, weight in load_file(shard).items():
            if name.endswith("input_linear.weight"):  # each expert's gate rows, and then its up rows
                for part, rows in zip(("gate", "up"), weight.chunk(2, 1), strict=True):
                    writer.add_tensor(
                        f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", rows.half().contiguous().numpy()
                    )
                continue
            target = names.get_name(name, try_suffixes=(".weight",))
            if target is None:
                raise SystemExit(f"unsupported tensor: {name}")
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # RoPE pairs row i with row i + half_head in transformers, but adjacent rows in ggml.
                weight = weight.unflatten(0, (-1, 2, half_head)).transpose(1, 2).flatten(0, 2)
            as_float = weight.ndim == 1 or "ffn_gate_inp" in target  # norms and routers, as in llama.cpp's converter
            writer.add_tensor(target, (weight.float() if as_float else weight.half()).numpy())


def write_f16(model: str, target: Path) -> None:
    patterns = ["config.json", "tokenizer*.json", "*.safetensors"]
    source = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=patterns))
    config = read_json(source / "config.json")
    if config["model_type"] not in FAMILIES or config.get("rope_scaling"):
        raise SystemExit(f"unsupported model: only {' and '.join(FAMILIES)} without RoPE scaling are handled")
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[FAMILIES[config["model_type"]][0]])
    writer.add_name(Path(model).name)
    add_shape(writer, config)
    add_tokenizer(writer, source, config)
    add_weights(writer, source, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def make_gguf(model: str, path: Path, kind: str = "Q4_0") -> None:
    """`model` is a folder or a Hub name. llama.cpp's own quantizer chooses each tensor's type."""
    with replacing(path) as partial, tempfile.TemporaryDirectory(dir=path.parent) as folder:
        unquantized = Path(folder) / "f16.gguf"
        write_f16(model, unquantized)
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama_cpp.llama_model_quantize(bytes(unquantized), bytes(partial), ctypes.byref(params)):
            raise SystemExit(f"llama.cpp could not quantize {model}")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        raise SystemExit(__doc__)
    make_gguf(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
