"""An MLC-LLM folder, read as a checkpoint: its config in Hugging Face's terms, its tensor names, and its shards."""

import functools
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import pydantic

from llmc.compiler.checkpoint.source import Source
from llmc.compiler.checkpoint.tensors import listed_files
from llmc.compiler.families.family import Family
from llmc.compiler.families.settings import Settings
from llmc.errors import LlmcError
from llmc.files import parse, read_json
from llmc.quantization.importer import Tensor
from llmc.quantization.mlc import SAME_AS, Mlc

log = logging.getLogger(__name__)

_FUSED = {"qkv": "self_attn.qkv_proj", "up": "mlp.gate_up_proj"}
# Where MLC's names for a layer's modules are not the checkpoint's.
_LAYER_NAMES: dict[str, dict[str, str]] = {
    **dict.fromkeys(("llama", "mistral", "gemma2"), _FUSED),
    **dict.fromkeys(("qwen2", "qwen3"), _FUSED | {"qkv": "self_attn.c_attn"}),
    "gemma3": {"up": "mlp.gate_up_proj"},
    "gemma3_text": {"up": "mlp.gate_up_proj"},
    "internlm2": {"up": "feed_forward.gate_up_proj"},
    "phi3": {"attention_norm": "ln", "qkv": "mixer.qkv_proj", "out": "mixer.out_proj"},
}
_TYPES = {*_LAYER_NAMES, "chatglm", "glm", "glm4", "gpt2"}  # those whose tensors' names in MLC are known
_UNSET = ("num_key_value_heads", "head_dim", "n_inner", "position_embedding_base", "context_window_size", "seq_length")
_LONGEST_DEFAULT = 32768  # the context of a model that MLC gave a sliding window in place of one


class _Record(pydantic.BaseModel):
    name: str
    shape: tuple[pydantic.NonNegativeInt, ...]
    dtype: str = pydantic.Field(pattern="^(float16|bfloat16|float32|uint32|int32)$")
    format: str = "raw"
    offset: pydantic.NonNegativeInt = pydantic.Field(alias="byteOffset")


class _Shard(pydantic.BaseModel):
    path: str = pydantic.Field(alias="dataPath")
    records: list[_Record]


class _Index(pydantic.BaseModel):
    records: list[_Shard]


def importer(mlc: Settings) -> Mlc:
    scheme = mlc.values.get("quantization")
    if not isinstance(scheme, str) or scheme not in SAME_AS:
        mlc.refuse("quantization", f"It imports {', '.join(SAME_AS)}; convert the original checkpoint instead.")
    return Mlc(scheme)


def checkpoint_config(mlc: Settings) -> Settings:
    """What the checkpoint's config.json said, as far as MLC kept it."""
    model, model_type = mlc.section("model_config"), mlc.values.get("model_type")
    values: dict[str, Any] = {}
    for part in (model, model.section("text_config")):
        values |= {**part.section("kwargs").values, **part.values}
    values = {key: value for key, value in values.items() if not (key in _UNSET and value in (0, -1, None))}
    values.pop("text_config", None)
    context = max(mlc.count("context_window_size", -1, least=-1), 0) or _LONGEST_DEFAULT
    longest = values.get("context_window_size", context)
    values = dict.fromkeys(("max_position_embeddings", "n_positions", "seq_length"), longest) | values
    values.setdefault("padded_vocab_size", values.get("vocab_size"))
    values["model_type"] = model_type
    if "position_embedding_base" in values:
        values["rope_theta"] = values["position_embedding_base"]
    if model_type == "mistral":
        values["sliding_window"] = max(mlc.count("sliding_window_size", -1, least=-1), 0)
    elif model_type == "gpt2":
        values["tie_word_embeddings"] = False  # MLC stores the head apart
    elif str(model_type).startswith("gemma"):
        values["hidden_activation"] = "gelu_pytorch_tanh"
        if model_type != "gemma2":
            _mend_gemma3(values)
    elif model_type == "chatglm" and "rope_ratio" not in values and longest != 8192:  # ChatGLM3-6B's, which has none
        log.warning("Note: this MLC config lacks the rope_ratio of GLM-4 and long ChatGLMs. Prefer the checkpoint.")
    return replace(model, values=values)


def _mend_gemma3(values: dict[str, Any]) -> None:
    if not values.get("sliding_window") and values.get("sliding_window_size") not in (None, -1):
        values["sliding_window"] = values["sliding_window_size"]
    if values.get("rope_theta") == 10000:  # MLC's default where the checkpoint relies on Gemma 3's own
        del values["rope_theta"]
    if values["model_type"] == "gemma3" and not values.get("rope_scaling"):
        log.warning("Note: this MLC config lacks the RoPE scaling of Gemma 3 4B and up. Prefer the checkpoint.")


def sizes(mlc: Settings) -> dict[str, int]:
    """Those of ModelConfig that the folder states."""
    stated = {**mlc.section("model_config").values, **mlc.values}
    keys = ("context_window_size", "prefill_chunk_size", "max_batch_size", "tensor_parallel_shards")
    return {key: stated[key] for key in keys if isinstance(stated.get(key), int) and stated[key] > 0}


def renamed(family: Family, model_type: str) -> Family:
    """MLC has already fused and transposed the matrices, put InternLM2's heads in order, and added Gemma's 1."""
    if model_type not in _TYPES:
        raise LlmcError(
            f"llmc does not read MLC-LLM's folders of {model_type}. Convert the original checkpoint instead."
        )
    old = family.weights
    new = replace(old, layer={**old.layer, **_LAYER_NAMES.get(model_type, {})}, transposed=False, norm_offset=0.0)
    if model_type == "internlm2":
        new = replace(new, qkv_rows=None)
    elif model_type == "chatglm":
        new = replace(new, model={**old.model, "embed": "embedding"})
    elif model_type == "phi3":
        new = replace(new, model={**old.model, "embed": "embd"}, layer_prefix="h.{}.", prefixes=("transformer.", ""))
    return replace(family, weights=new)


def open_tensors(source: Source) -> dict[str, Tensor]:
    path = source.find("tensor-cache.json") or source.find("ndarray-cache.json")
    if not path:
        raise LlmcError(f"{source.name} has no tensor-cache.json, so no weights. Download the whole MLC folder.")
    shards = parse(_Index, read_json(path), path).records
    listed_files(source, path, [shard.path for shard in shards])
    tensors = {}
    for shard in shards:
        file = source.folder / shard.path
        for record in shard.records:
            halved = (record.dtype, record.format) == ("float32", "f32-to-bf16")  # other dtypes say so too, idly
            dtype = np.dtype(ml_dtypes.bfloat16 if halved else record.dtype)
            if file.stat().st_size < record.offset + dtype.itemsize * math.prod(record.shape):
                raise LlmcError(f"{file} is cut short ({file.stat().st_size:,} bytes). Download it again.")
            tensors[record.name] = Tensor(record.shape, functools.partial(_read, file, record, dtype))
    return tensors


def _read(file: Path, record: _Record, dtype: np.dtype) -> np.ndarray:
    return np.fromfile(file, dtype, math.prod(record.shape), offset=record.offset).reshape(record.shape)
