"""SmolLM3: a Llama in which every few layers have no RoPE."""

from llmc.architecture import Architecture, LayerSpec
from llmc.compiler.families import llama
from llmc.compiler.families.family import Family
from llmc.compiler.families.settings import Settings


def _has_rope(config: Settings) -> list[int]:
    """Despite its name, `no_rope_layers` holds 1 for a layer with RoPE. It may be longer than the model."""
    layers, interval = config.count("num_hidden_layers"), config.count("no_rope_layer_interval", 4)
    marks = config.values.get("no_rope_layers") or [int((layer + 1) % interval != 0) for layer in range(layers)]
    if not isinstance(marks, list) or len(marks) < layers or any(mark not in (0, 1) for mark in marks):
        config.malformed("no_rope_layers", f"a list of {layers} zeros and ones")
    return marks[:layers]


def _read(config: Settings, context: int) -> Architecture:
    bias, has_rope = config.flag("attention_bias", False), _has_rope(config)
    mixer = llama.read_attention(config, context, qkv_bias=bias, out_bias=bias)
    mlp, slides = llama.read_mlp(config, bias=config.flag("mlp_bias", False)), config.flag("use_sliding_window", False)
    windows = llama.read_windows(config, lambda layer: slides and not has_rope[layer])
    mixers = [
        mixer.model_copy(update={"window": window, "rope": mixer.rope if rope else None})
        for window, rope in zip(windows, has_rope, strict=True)
    ]
    return llama.read_decoder(config, [LayerSpec(mixer=mixer, feed_forward=mlp) for mixer in mixers])


_DEFAULTS = {"max_position_embeddings": 32768, "rope_theta": 2e6, "num_key_value_heads": 4, "tie_word_embeddings": True}
SMOLLM3 = Family(_read, llama.WEIGHTS, _DEFAULTS, honours=("no_rope_layers",))
