"""Stores tiny models in the current format, with what llmc and transformers make of them. Run it once for each
format, with the commit that releases it:

    python -m tests.compatibility.make_fixture tests/compatibility/format_N [NAME ...]

Each model's folder is as `llmc convert_weight` and `llmc gen_config` left it, and also has:

    answer.json            a question, the length of its prompt, llmc's greedy token ids, and the logprobs' tolerance
    answer-logits.npy      transformers' logits for those tokens, [tokens, vocabulary], from the dequantized weights
    library-metadata.json  for some: the .llmc_metadata section of a library that this llmc compiled

A file that exists is never written again. Only llmc's commands and public names are used, so any release can run this.
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image

from llmc import LLM
from tests import foreign, tiny, vision_models
from tests.commands import llmc

ANSWER_TOKENS = 8
# In transformers each greedy token leads by this many nats. Instruction sets round differently, but by far less.
MARGIN = 0.2
# The error allowed in a position's logprobs, relative to its logits. For quantized matrices the CPU rounds the inputs
# to 8 bits, which gives up to 0.09 here; weights that are read in a wrong order give over 1.
FLOAT32, HALF, INT8 = 1e-4, 0.02, 0.15
PORTABLE_ARCH = "x86-64-v3"  # of the libraries whose metadata is stored

# Heads of 32 share their kernel objects with the other tests. Quantized rows need two groups of 32 to show their order.
WIDE = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
NARROW = WIDE | {"hidden_size": 32, "intermediate_size": 32}
TIED, WINDOW = {"tie_word_embeddings": True}, {"sliding_window": 8}
GEMMA = TIED | WINDOW | {"query_pre_attn_scalar": 48}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
GEMMA3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
}
ENCODER = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
ENCODER |= {"image_size": 56, "patch_size": 14}  # 16 patches, which make 4 tokens
CHATML = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **fields}}


class Case(NamedTuple):
    model_type: str
    shape: dict  # transformers config keys
    scheme: str  # or the packing of a checkpoint that is quantized already
    tolerance: float
    config_flags: str = ""
    prompt: str = CHATML  # what the chat template should make of a question, with the picture's tokens if it has one


# Between them they have every scheme, and a value other than the default in every field of the architecture.
CASES = {
    "gptq": Case("qwen2", {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32}, "gptq", INT8),
    "awq": Case("qwen2", WIDE | WINDOW | {"use_sliding_window": True, "max_window_layers": 1}, "awq", INT8),
    "q4f16_1": Case("llama", WIDE | TIED | rope("llama3", **LLAMA3), "q4f16_1", INT8),
    "q4f16_cal": Case("llama", WIDE, "q4f16_cal", INT8),
    "q4bf16_1": Case("qwen3", WIDE, "q4bf16_1", INT8),
    "q4f32_1": Case("mistral", WIDE | WINDOW, "q4f32_1", INT8),
    "q8f16_1": Case(
        "gemma2", WIDE | GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 8.0}, "q8f16_1", INT8
    ),
    "q0f16": Case(
        "llama",
        NARROW
        | {"attention_bias": True, "mlp_bias": True}
        | rope("yarn", factor=4.0, original_max_position_embeddings=1024),
        "q0f16",
        HALF,
    ),
    "q0f32": Case("glm4", NARROW | TIED | rope("default", partial_rotary_factor=0.5), "q0f32", FLOAT32),
    "gemma3": Case(
        "gemma3_text",
        NARROW | GEMMA | {"layer_types": list(GEMMA3_ROPE), "rope_parameters": GEMMA3_ROPE},
        "q0bf16",
        HALF,
    ),
    "gpt2": Case(
        "gpt2",
        TIED | {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "max_position_embeddings": 128},
        "q4f16_1 --embedding-bits 4",
        INT8,
    ),
    "two_shards": Case(
        "llama",
        WIDE | {"num_key_value_heads": 2} | rope("dynamic", factor=2.0),
        "q4f16_1",
        INT8,
        "--tensor-parallel-shards 2 --conv-template phi-3 --context-window-size 512 --max-batch-size 16",
        "<|user|>\n{}<|end|>\n<|assistant|>\n",  # <|end|> is several tokens here, and so a stop string
    ),
    "smolvlm": Case(
        "idefics3",
        WIDE | {"model_type": "llama"},
        "q4f16_1",
        INT8,
        prompt=CHATML.format("*<row_1_col_1>#*<row_1_col_2>#\n\n*<global-img>#*{}")
        .replace("*", "<fake_token_around_image>")
        .replace("#", "<image>" * 4),
    ),
    "internvl": Case(
        "internvl",
        NARROW | {"model_type": "qwen2"},
        "q0f16",
        HALF,
        prompt=CHATML.format("<img>" + "<IMG_CONTEXT>" * 3 * 4 + "</img>\n{}"),
    ),
}


def chat(question, picture=None):
    parts = [{"type": "image", "image": picture}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts if picture else question}]


def save_vision_checkpoint(case, checkpoint, picture):
    """Gives the model, and the picture as its input."""
    text, side = tiny.SHAPE | case.shape | {"vocab_size": 576}, ENCODER["image_size"]
    shared = {"text_config": text, "image_token_id": vision_models.IMAGE_TOKEN, "tie_word_embeddings": False}
    if case.model_type == "idefics3":
        config = transformers.Idefics3Config(vision_config=dict(ENCODER), pad_token_id=0, **shared)
        model = vision_models._randomized(transformers.Idefics3ForConditionalGeneration(config))
        foreign.snap_to_four_bits(model)
        for layer in model.model.text_model.layers:  # snapped rows are alike, and attention would miss the picture
            layer.self_attn.q_proj.weight.data[::2] *= -1
        processor = vision_models.Idefics3ImageProcessorPil(
            size={"longest_edge": 2 * side}, max_image_size={"longest_edge": side}
        )
        pixels = processor([[picture]], return_tensors="pt")
        tokens = ["<image>", "<fake_token_around_image>", "<global-img>", *vision_models._GRID_TOKENS]
        vision_models._save_tokenizer(checkpoint, tokens)
        tiny.edit_json(checkpoint / "tokenizer_config.json", chat_template=vision_models._PARTS_ONLY)
    else:
        encoder = ENCODER | {"hidden_size": 32, "num_attention_heads": 1, "norm_type": "rms_norm", "use_qk_norm": True}
        config = transformers.InternVLConfig(vision_config=encoder, **shared)
        model = vision_models._randomized(transformers.InternVLForConditionalGeneration(config))
        processor = vision_models.GotOcr2ImageProcessorPil(
            size={"height": side, "width": side}, max_patches=4, **vision_models.IMAGENET
        )
        pixels = processor([picture], crop_to_patches=True, return_tensors="pt")
        vision_models._save_tokenizer(checkpoint, ["<IMG_CONTEXT>", "<img>", "</img>"])
    model.get_input_embeddings().weight.data *= 8  # or the picture would drown the text, and one token always win
    model.save_pretrained(checkpoint)
    processor.save_pretrained(checkpoint)
    return model, {"pixel_values": pixels["pixel_values"]}


def convert(case, checkpoint, folder, picture):
    """Gives a transformers model with the weights that `folder` has stored, and its inputs besides the tokens."""
    inputs, flags = {}, f"--quantization {case.scheme}"
    if picture:
        model, inputs = save_vision_checkpoint(case, checkpoint, Image.open(picture))
    else:
        model = tiny.tiny_model(case.model_type, **case.shape)
        if case.model_type.startswith("gemma"):  # or its large, tied embeddings would make it repeat its input
            model.model.norm.weight.data[::2] -= 2
        if case.model_type == "gpt2":
            model.transformer.wte.weight.data *= 2  # or one token would win whatever came before
            model.transformer.wpe.weight.data *= 8
            foreign.snap_to_four_bits(model)
        if case.scheme in ("gptq", "awq"):  # GPTQ in activation order has every kind of stored tensor
            foreign.save(checkpoint, *foreign.packed(model, case.scheme, shuffled=case.scheme == "gptq"))
            flags = ""
        else:
            foreign.save(checkpoint, model.config.to_dict(), foreign.state_of(model))
    calibration = "--calibration-tokens 2048" * (case.scheme == "q4f16_cal")
    llmc(f"convert_weight {checkpoint} {flags} {calibration} -o {folder}")
    llmc(f"gen_config {checkpoint} {flags} {case.config_flags} -o {folder}")
    stored_exactly = picture or not flags or case.model_type in ("gpt2", "glm4")
    return model if stored_exactly else tiny.reference(checkpoint, folder), inputs


@torch.no_grad()
def clear_answer(model, inputs, tokenizer, prompt):
    """The first of some random questions whose greedy answer is varied text, with MARGIN at every token."""
    for seed in range(3000):
        question = " ".join(random.Random(seed).choices(tiny.TEXT.split(), k=12))
        ids, answer, rows = tokenizer.encode(prompt.format(question)).ids, [], []
        while len(answer) < ANSWER_TOKENS:
            rows.append(model(torch.tensor([ids + answer]), use_cache=False, **inputs).logits[0, -1])
            (best, second), (token, _) = rows[-1].topk(2)
            if best - second < MARGIN or not 2 < token < tiny.SHAPE["vocab_size"] or answer.count(token) == 3:
                break
            answer.append(int(token))
        else:
            return question, ids, answer, torch.stack(rows).numpy()
    raise AssertionError("no question has a clear answer")


@torch.no_grad()
def save_heads(checkpoint, model, prompt, answer, heads=2):
    """Medusa heads in the published layout, fitted to foresee this one answer."""
    states = model.model(torch.tensor([prompt + answer])).last_hidden_state[0, len(prompt) - 1 :]
    generator, width, tensors = torch.Generator().manual_seed(0), states.shape[1], {}
    for head in range(heads):
        weight, bias = torch.randn(width, width, generator=generator) / 4, torch.randn(width, generator=generator)
        targets = torch.nn.functional.one_hot(torch.tensor(answer[head + 1 :]), model.config.vocab_size)
        seen = states[: len(targets)]
        seen = seen + torch.nn.functional.silu(seen @ weight.T + bias)
        projection = (torch.linalg.pinv(seen) @ (20.0 * targets)).T
        tensors |= {f"{head}.0.linear.weight": weight, f"{head}.0.linear.bias": bias, f"{head}.1.weight": projection}
    checkpoint.mkdir()
    torch.save({name: tensor.contiguous() for name, tensor in tensors.items()}, checkpoint / "medusa_lm_head.pt")
    (checkpoint / "config.json").write_text(json.dumps({"medusa_num_heads": heads, "medusa_num_layers": 1}))


def store_metadata(folder, library, overrides):
    llmc(f"compile {folder} --device cpu --arch {PORTABLE_ARCH} --overrides {overrides} -o {library}")
    section = f".llmc_metadata={folder / 'library-metadata.json'}"
    subprocess.run(["objcopy", "--dump-section", section, library], check=True)


def make(name, work, picture):
    """Writes the fixture into work/out, and beside the one with two shards its Medusa heads."""
    case, checkpoint, folder = CASES[name], work / "checkpoint", work / "out" / name
    picture = picture if case.model_type in ("idefics3", "internvl") else None
    model, inputs = convert(case, checkpoint, folder, picture)
    tokenizer = tiny.Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    question, prompt, answer, logits = clear_answer(model, inputs, tokenizer, case.prompt)
    with LLM(folder, device="cpu") as llm:
        (output,) = llm.chat(chat(question, picture), temperature=0, max_tokens=ANSWER_TOKENS)
        if picture:
            mirrored = chat(question, Image.open(picture).transpose(Image.Transpose.FLIP_LEFT_RIGHT))
            (other,) = llm.chat(mirrored, temperature=0, max_tokens=ANSWER_TOKENS)
            assert other.token_ids != output.token_ids, "the answer does not depend on the picture"
    assert (output.prompt_tokens, output.token_ids) == (len(prompt), answer), "llmc differs from transformers"
    fields = {"question": question, "picture": picture and picture.name, "prompt_tokens": output.prompt_tokens}
    fields |= {"token_ids": output.token_ids, "text": output.text, "tolerance": case.tolerance}
    (folder / "answer.json").write_text(json.dumps(fields) + "\n")
    np.save(folder / "answer-logits.npy", logits)
    if name == "two_shards":
        store_metadata(folder, work / "lib.so", "prefill_chunk_size=64")
        save_heads(work / "heads", model, prompt, answer)
        llmc(f"convert_weight {work / 'heads'} --quantization {case.scheme} -o {folder.with_name('medusa')}")
        store_metadata(folder.with_name("medusa"), work / "heads.so", "tensor_parallel_shards=2")


def copy_if_new(source, target):
    if not Path(target).exists():
        shutil.copy(source, target)
    elif target.endswith(".safetensors"):
        assert Path(source).read_bytes() == Path(target).read_bytes(), f"the answer is not that of {target}"


if __name__ == "__main__":
    root = Path(sys.argv[1]).absolute()
    root.mkdir(exist_ok=True)
    if not (root / "picture.png").exists():
        vision_models.picture(0, (80, 40)).save(root / "picture.png")  # two tiles and a thumbnail
    for name in sys.argv[2:] or CASES:
        if not (root / name / "answer.json").exists():
            with tempfile.TemporaryDirectory() as work:
                make(name, Path(work), root / "picture.png")
                shutil.copytree(Path(work) / "out", root, copy_function=copy_if_new, dirs_exist_ok=True)
            print("stored", name, flush=True)
