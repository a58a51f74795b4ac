"""Random LoRA adapters, made and run by PEFT."""

import copy

import peft
import torch

ATTENTION, MLP = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
# Three ranks, and each of PEFT's ways to vary rank and scale.
THREE = {
    "narrow": {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]},
    "rs": {"r": 16, "lora_alpha": 4, "use_rslora": True, "target_modules": ATTENTION + MLP},
    "patterned": {
        "r": 8,
        "lora_alpha": 8,
        "target_modules": ["k_proj", "o_proj", *MLP],
        "rank_pattern": {"up_proj": 24, r"layers\.1\.self_attn\.k_proj": 2},
        "alpha_pattern": {"down_proj": 12, "up_proj": 20},
    },
}


def adapted(base, folder, seed=0, **config):
    """A copy of `base` with a random adapter, which is also saved in `folder`."""
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**config)).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            parameter.data.normal_(std=0.6 / parameter.shape[-1] ** 0.5, generator=generator)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def three(base, folder):
    """By name, which is also that of its folder."""
    return {name: adapted(base, folder / name, seed, **config) for seed, (name, config) in enumerate(THREE.items())}
