"""GPT-2: learned positions, layer norms, biases, and an MLP with no gate."""

from llmc.architecture import Architecture, Attention, LayerSpec, Mlp
from llmc.compiler.families.family import Family, WeightMap
from llmc.compiler.families.settings import Settings

_WEIGHTS = WeightMap(
    model={"embed": "wte", "positions": "wpe", "norm": "ln_f", "head": "lm_head"},
    layer_prefix="h.{}.",
    layer={
        "attention_norm": "ln_1",
        "qkv": "attn.c_attn",
        "out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
    },
    prefixes=("transformer.", ""),
    foreign=(".attn.bias", ".attn.masked_bias"),  # the causal mask
    transposed=True,
)
_KEYS = {"hidden_size": "n_embd", "intermediate_size": "n_inner", "num_hidden_layers": "n_layer"}
_KEYS |= {"num_attention_heads": "n_head", "num_key_value_heads": "n_head", "head_dim": "n_embd"}


def _read(config: Settings, context: int) -> Architecture:
    config.choice("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
    config.choice("scale_attn_by_inverse_layer_idx", False)
    config.choice("add_cross_attention", False)
    hidden, heads = config.count("n_embd"), config.count("n_head")
    scale = None if config.flag("scale_attn_weights", True) else 1.0
    mixer = Attention(heads=heads, kv_heads=heads, head_dim=hidden // heads, qkv_bias=True, out_bias=True, scale=scale)
    mlp = Mlp(intermediate_size=config.count("n_inner", 4 * hidden), activation="gelu_tanh", gated=False, bias=True)
    return Architecture.of_layers(
        [LayerSpec(mixer=mixer, feed_forward=mlp)] * config.count("n_layer"),
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        tied_embeddings=config.flag("tie_word_embeddings", True),
        learned_positions=config.count("n_positions"),
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
    )


GPT2 = Family(_read, _WEIGHTS, {"n_positions": 1024}, _KEYS | {"max_position_embeddings": "n_positions"})
