"""Tiny random checkpoints, and transformers models to compare llmc with."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SHAPE = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
TEXT = """The keeper of the lighthouse climbed the stairs every evening, counted the ships, and wrote their names in a
book. Hello, world! What is the capital of France? The capital of France is Paris. You are a helpful assistant, and
the user would like an answer: one, two, three, four, five, six, seven, eight, nine, ten. When the weather turned, the
quick brown fox jumped over the lazy dog, then ran through the garden into the forest beyond the river. The system
reads each message, thinks about the question, and replies with something short. def main(): return {"name": 12345}
Nothing that happens there should surprise anyone who has been watching the water from morning until night."""


def tiny_model(model_type: str = "llama", seed: int = 0, **overrides: Any) -> transformers.PreTrainedModel:
    """A float32 model of any transformers family. `overrides` are config keys."""
    fields = SHAPE | overrides
    if model_type == "gpt2":
        fields["n_inner"] = fields.pop("intermediate_size")
        del fields["num_key_value_heads"]
    config = transformers.AutoConfig.for_model(
        model_type, **json.loads(json.dumps(fields))
    )  # it edits what it is given
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(generator=generator)
            if name.endswith("bias"):
                parameter *= 0.1
            elif name.endswith("sinks"):  # as large as the scores, or they would hardly matter
                parameter.mul_(2.0).add_(3.0)
            elif name.endswith("A_log"):  # from heads that forget at once to heads that remember a whole text
                parameter.copy_(torch.linspace(-5, 1, len(parameter)))
            elif parameter.ndim == 1:  # the norms of Gemma 2 and 3 multiply by one plus their weight
                parameter.mul_(0.1).add_(0.0 if model_type.startswith(("gemma2", "gemma3")) else 1.0)
                if model_type.startswith("gemma4"):  # it does not scale scores, and divides the router's input
                    size = len(parameter) ** 0.5
                    parameter *= 2 / size if "k_norm" in name else size if name.endswith("router.scale") else 1
            else:  # with small queries and keys attention is nearly uniform, which would hide faults in RoPE
                gain = (
                    2.0 if any(part in name for part in ("q_proj", "q_b_proj", "k_proj", "qkv_proj", "c_attn")) else 1.0
                )
                parameter *= gain / parameter.shape[-2 if is_transposed(model, name) else -1] ** 0.5
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(std=0.2, generator=generator)
            elif name.endswith("layer_scalar"):
                buffer.uniform_(0.3, 0.9, generator=generator)
    return model


def is_transposed(model: transformers.PreTrainedModel, name: str) -> bool:
    """Whether that matrix is [inputs, outputs]."""
    return ".c_" in name or (model.config.model_type == "gpt_oss" and ".experts." in name)


@functools.cache
def _tokenizer_json() -> str:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=512,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    assert tokenizer.get_vocab_size() == 512
    return tokenizer.to_str()


def save_tokenizer(folder: Path) -> None:
    """A byte-level BPE of 512 ids, with ChatML's tokens and template."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(_tokenizer_json(), encoding="utf-8")
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def save_checkpoint(folder: Path, model_type: str = "llama", seed: int = 0, **overrides: Any) -> Path:
    """Save `tiny_model` and the tokenizer in `folder`, and return it."""
    transformers.utils.logging.disable_progress_bar()
    tiny_model(model_type, seed, **overrides).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def edit_json(path: Path, **changes: Any) -> None:
    """Set keys of a JSON file; the value `...` removes one."""
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in fields.items() if value is not ...}))


def stored_weights(converted: Path) -> dict[str, np.ndarray]:
    """A converted folder's weights and biases in float32, dequantized with none of llmc's code."""
    tensors = load_file(converted / "weights.safetensors")
    stored = {name: (t.float() if t.is_floating_point() else t).numpy() for name, t in tensors.items()}
    weights = {name: array for name, array in stored.items() if name.endswith((".weight", ".bias"))}
    for module in (name.removesuffix(".codes") for name in stored if name.endswith(".codes")):
        codes, scales = stored[f"{module}.codes"], stored[f"{module}.scales"]
        bits = codes.shape[-1] // (4 * scales.shape[-1])
        codes = np.unpackbits(codes, axis=-1, bitorder="little").reshape(-1, bits) @ 2 ** np.arange(
            bits, dtype=np.uint8
        )
        zeros = stored.get(f"{module}.zeros", np.full_like(scales, 2 ** (bits - 1)))
        weight = (codes.reshape(*scales.shape, 32) - zeros[..., None]) * scales[..., None]
        weight = weight.reshape(*scales.shape[:-1], -1)
        if (permutation := stored.get(f"{module}.permutation")) is not None:
            weight = np.take_along_axis(weight, np.argsort(permutation)[..., None, :], -1)
        weights[f"{module}.weight"] = weight  # with any padding of the last group
    return weights


def reference(checkpoint: Path | str, converted: Path | None = None) -> transformers.PreTrainedModel:
    """The checkpoint in float32 transformers. With `converted`, its matrices are that folder's, dequantized.

    `converted` is for the families that share Llama's names: Llama, Mistral, Qwen and Gemma, and Qwen2-MoE.
    """
    transformers.utils.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint, dtype=torch.float32, attn_implementation="eager"
    ).eval()
    if converted is None:
        return model
    weights = stored_weights(converted)
    targets = {"embed": [model.model.embed_tokens], "head": [model.lm_head]}
    for number, layer in enumerate(model.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        targets[f"layers.{number}.qkv"] = [attention.q_proj, attention.k_proj, attention.v_proj]
        targets[f"layers.{number}.out"] = [attention.o_proj]
        prefix = f"layers.{number}"
        if experts := getattr(mlp, "experts", None):
            for kind, stack in (("up", experts.gate_up_proj), ("down", experts.down_proj)):
                stack.data.copy_(torch.from_numpy(weights[f"{prefix}.experts.{kind}.weight"][..., : stack.shape[2]]))
            targets[f"{prefix}.router"] = [mlp.gate, mlp.shared_expert_gate]
            prefix, mlp = f"{prefix}.shared", mlp.shared_expert
        targets[f"{prefix}.up"] = [mlp.gate_proj, mlp.up_proj]
        targets[f"{prefix}.down"] = [mlp.down_proj]
    if model.config.tie_word_embeddings:
        del targets["head"]
    for name, parts in targets.items():
        rows, columns = [len(part.weight) for part in parts], parts[0].weight.shape[1]
        for part, weight in zip(parts, torch.from_numpy(weights[f"{name}.weight"]).split(rows), strict=True):
            part.weight.data.copy_(weight[:, :columns])
    return model


def reference_logits(model: transformers.PreTrainedModel, tokens: list[int]) -> np.ndarray:
    """[tokens, vocabulary]"""
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
