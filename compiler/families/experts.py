"""The config keys and tensor names that most families with experts share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from llmc.abi import MAX_EXPERTS, MAX_TOP_K
from llmc.architecture import Attention, Experts, LayerSpec, Mlp
from llmc.compiler.families import llama
from llmc.compiler.families.family import FusedExperts, WeightMap
from llmc.compiler.families.settings import Settings

# Makers differ in their name for the count, and transformers may save it under another.
COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
# For Family.keys, where the config has no `moe_intermediate_size` and the experts' width is that of an MLP.
ONE_WIDTH = {"moe_intermediate_size": "intermediate_size"}

WEIGHTS = replace(
    llama.WEIGHTS,
    layer={
        **llama.WEIGHTS.layer,
        "router": "mlp.gate",
        "experts.up": ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
        "experts.down": "mlp.experts.{}.down_proj",
    },
    fused=FusedExperts({"experts.up": "mlp.experts.gate_up_proj", "experts.down": "mlp.experts.down_proj"}),
)


def with_shared_expert(module: str, **others: str | tuple[str, ...]) -> WeightMap:
    """WEIGHTS, with a shared expert under this name, and `others` as further entries for a layer."""
    up, down = (f"{module}.gate_proj", f"{module}.up_proj"), f"{module}.down_proj"
    return replace(WEIGHTS, layer={**WEIGHTS.layer, "shared.up": up, "shared.down": down, **others})


def read_mlp(config: Settings, width_key: str) -> Mlp:
    activation = llama.ACTIVATIONS[config.choice("hidden_act", *llama.ACTIVATIONS)]
    return Mlp.model_validate({"intermediate_size": config.count(width_key), "activation": activation})


def read_experts(config: Settings, expert: Mlp, top_k_key: str = "num_experts_per_tok", **differences: Any) -> Experts:
    """`differences` holds fields of Experts."""
    key, *others = [key for key in COUNT_KEYS if key in config] or COUNT_KEYS[:1]
    count, top_k = config.count(key), config.count(top_k_key)
    for other in others:
        if config.count(other) != count:
            config.malformed(other, f"the same as {key}, {count}")
    if count > MAX_EXPERTS:
        config.refuse(key, f"It implements up to {MAX_EXPERTS} experts in a layer.")
    if top_k > count:
        config.malformed(top_k_key, f"at most {key}, {count}")
    if top_k > MAX_TOP_K:
        config.refuse(top_k_key, f"It implements up to {MAX_TOP_K}.")
    return Experts(count=count, top_k=top_k, expert=expert, **differences)


def read_with_sigmoid_router(config: Settings, expert: Mlp, shared: Mlp | None) -> Experts:
    """DeepSeek-V3's router, which has a bias and groups."""
    return read_experts(
        config,
        expert,
        sigmoid=True,
        score_bias=True,
        groups=config.count("n_group", 1),
        top_groups=config.count("topk_group", 1),
        normalized=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 1.0),
        shared=shared,
    )


def read_layers(
    config: Settings,
    mixer: Attention,
    experts: Experts,
    windows: Sequence[int] = (),
    is_dense: Callable[[int], bool] = lambda layer: False,
) -> list[LayerSpec]:
    """Layers that differ in their windows, and in that some have a dense MLP."""
    return [
        LayerSpec(
            mixer=mixer.model_copy(update={"window": window}),
            feed_forward=llama.read_mlp(config) if is_dense(layer) else experts,
        )
        for layer, window in enumerate(windows or (0,) * config.count("num_hidden_layers"))
    ]
