"""BERT, RoBERTa and XLM-RoBERTa: encoders, whose norms follow each residual sum."""

from collections.abc import Mapping

import numpy as np

from llmc.architecture import Architecture, Attention, LayerSpec, Mlp
from llmc.compiler.families.family import Family, WeightMap
from llmc.compiler.families.settings import Settings
from llmc.errors import LlmcError
from llmc.quantization.importer import Tensor

_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_POSITIONS, _TYPES = "embeddings.position_embeddings", "embeddings.token_type_embeddings"
_WEIGHTS = WeightMap(
    model={
        "embed": "embeddings.word_embeddings",
        "positions": _POSITIONS,
        "norm": "embeddings.LayerNorm",
        "head": "head",
    },
    layer_prefix="encoder.layer.{}.",
    layer={
        "qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
        "out": "attention.output.dense",
        "attention_post_norm": "attention.output.LayerNorm",
        "up": "intermediate.dense",
        "down": "output.dense",
        "mlp_post_norm": "output.LayerNorm",
    },
    prefixes=("", "bert.", "roberta."),
    foreign=("pooler.", "cls.predictions.", "cls.seq_relationship.", "lm_head.", "_ids"),
)


def positions(config: Settings) -> int:
    return config.count("max_position_embeddings") - _first_position(config)


def _first_position(config: Settings) -> int:
    """RoBERTa counts from after its padding token's id."""
    return 0 if config.values["model_type"] == "bert" else config.count("pad_token_id", 1, least=0) + 1


def _read(config: Settings, context: int) -> Architecture:
    config.choice("position_embedding_type", "absolute")
    config.choice("is_decoder", False)
    if "AutoModel" in config.section("auto_map").values:  # its own code may do anything under this model_type
        config.refuse("auto_map")
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    mixer = Attention(heads=heads, kv_heads=heads, head_dim=hidden // heads, qkv_bias=True, out_bias=True)
    exact = config.choice("hidden_act", "gelu", "gelu_new", "gelu_pytorch_tanh") == "gelu"
    width = config.count("intermediate_size")
    mlp = Mlp(intermediate_size=width, activation="gelu" if exact else "gelu_tanh", gated=False, bias=True)
    return Architecture.of_layers(
        [LayerSpec(mixer=mixer, feed_forward=mlp, pre_norms=False, post_norms=True)]
        * config.count("num_hidden_layers"),
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        learned_positions=positions(config),
        token_types=min(2, config.count("type_vocab_size", 2)),
        norm="layer",
        norm_eps=config.number("layer_norm_eps", 1e-12),
        bidirectional=True,
    )


def with_one_position_table(tensors: Mapping[str, Tensor], config: Settings, arch: Architecture) -> dict[str, Tensor]:
    """The positions' table once for each token type, with that type's embedding added. Norms get today's names."""
    found = {}
    for name, tensor in tensors.items():
        for old, new in _OLD_NAMES.items():
            name = name.replace(old, new)
        found[name] = tensor
    prefix = next((prefix for prefix in _WEIGHTS.prefixes if f"{prefix}{_POSITIONS}.weight" in found), "")
    places, types = (found.pop(f"{prefix}{table}.weight", None) for table in (_POSITIONS, _TYPES))
    if not (places and types) or places.shape[1:] != types.shape[1:]:
        raise LlmcError(f"the weights beside {config.source} lack {_POSITIONS} or {_TYPES}. Download them again.")
    first, count = _first_position(config), min(arch.token_types, types.shape[0])

    def read() -> np.ndarray:
        sums = types.read()[:count, None].astype(np.float32) + places.read()[first:].astype(np.float32)
        return sums.reshape(-1, places.shape[1])

    return found | {f"{prefix}{_POSITIONS}.weight": Tensor((count * (places.shape[0] - first), places.shape[1]), read)}


BERT = Family(_read, _WEIGHTS, {"max_position_embeddings": 512})
