"""A damaged file is read, or refused with an error that a user can act on, by every reader that llmc has."""

import base64
import contextlib
import functools
import io
import json
import os
import re
import shutil
import struct
from pathlib import Path

import gguf
import numpy as np
from PIL import Image, PngImagePlugin
from safetensors.numpy import load_file, save

from llmc.compiler.checkpoint.checkpoint import Checkpoint
from llmc.compiler.convert.adapter import convert_adapter
from llmc.compiler.convert.weights import convert_weight
from llmc.compiler.gen_config.config import gen_config
from llmc.config import ModelConfig
from llmc.errors import LlmcError
from llmc.heads import HeadsConfig
from llmc.metadata import SECTION, _section, read_metadata
from llmc.runtime.deploy.deployment import Compiled
from llmc.runtime.frontend.images.decoding import ImageSource
from llmc.runtime.frontend.processor import InputProcessor
from llmc.runtime.worker.checked_weights import open_weights
from llmc.weights import StoredWeights
from tests import foreign, ggufs, hybrids, pooled, tiny
from tests.compiler.checkpoint.test_mlc import mlc_folder
from tests.compiler.checkpoint.test_tokenizers import sentencepiece_bytes
from tests.fuzz.cases import memory_cap, quick_and_long, run_cases
from tests.fuzz.damage import damaged_bytes, damaged_value
from tests.quantization import test_mixed_imports as mixed

ROOT = Path(__file__).parents[2]
FORMAT_1 = ROOT / "tests/compatibility/format_1"


@functools.cache
def keys():
    """Every word that the readers quote, as each may be a key that they look for."""
    folders = ("compiler/families", "compiler/checkpoint", "compiler/gen_config")
    sources = "".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return sorted(set(re.findall(r'"([a-z_]{4,})"', sources)))


def damaged_json(draw, text):
    value = json.loads(text)
    for _ in range(draw.choice([1, 1, 2])):
        if isinstance(value, dict) and "quantization_config" in value and draw.random() < 0.7:
            value["quantization_config"] = damaged_value(draw, value["quantization_config"], keys())
        else:
            value = damaged_value(draw, value, keys())
    return json.dumps(value).encode()


def damaged(draw, path, data):
    """Mostly in a way that keeps the outer form whole, so that what is inside gets read."""
    whole = draw.random() < 0.85
    if path.suffix == ".json" and whole:
        return damaged_json(draw, data)
    if path.suffix == ".safetensors":
        end = 8 + int.from_bytes(data[:8], "little")
        header = damaged_json(draw, data[8:end])
        return (
            len(header).to_bytes(8, "little") + header + data[end:] if whole else damaged_bytes(draw, data, range(end))
        )
    if path.suffix == ".gguf":
        return damaged_gguf(draw, path, data, whole)
    if path.suffix == ".so":
        section = _section(io.BytesIO(data), SECTION)
        if whole and draw.random() < 0.6:
            compact = damaged_json(draw, section).replace(b", ", b",").replace(b": ", b":")
            return data.replace(section, compact.ljust(len(section))[: len(section)])
        table = int.from_bytes(data[0x28:0x30], "little")
        return damaged_bytes(draw, data, draw.choice([range(64), range(table, len(data))]))
    return damaged_bytes(draw, data)


def damaged_gguf(draw, path, data, whole):
    """Its header's bytes, or the value of a key, under any of the format's types."""
    values, starts = gguf_layout(path, data)
    if not whole or draw.random() < 0.3:
        at = draw.choice(starts)
        return damaged_bytes(draw, data, draw.choice([range(at, at + 80), range(at, at + 80), range(starts[-1])]))
    number, names = draw.randrange(len(values)), list(values)
    name, value = names[number], damaged_value(draw, values[names[number]])
    if draw.random() < 0.3:
        name = f"{values['general.architecture']}.{draw.choice(gguf_keys())}"
    entry = gguf_value(name)[4:] + gguf_value(value)
    header = data[: starts[number]] + entry + data[starts[number + 1] : starts[-1]]
    return header + bytes(-len(header) % 32) + data[starts[-1] + -starts[-1] % 32 :]


@functools.cache
def gguf_keys():
    source = (ROOT / "compiler/checkpoint/gguf/config.py").read_text()
    return sorted(set(re.findall(r'"([a-z_]+[._][a-z_.]+)"', source)))


@functools.cache
def gguf_layout(path, data):
    """The keys' values; and where each key starts, then each tensor's entry, and where the header ends."""
    reader = gguf.GGUFReader(path)
    fields = [field for name, field in reader.fields.items() if not name.startswith("GGUF.")]
    entries = [*fields, *(tensor.field for tensor in reader.tensors)]
    end = entries[-1].offset + sum(part.nbytes for part in entries[-1].parts)
    return {field.name: field.contents() for field in fields}, [*(entry.offset for entry in entries), end]


def gguf_value(value):
    """Its type's number and its bytes. A list takes the type of its first item."""
    if isinstance(value, list):
        items = [gguf_value(item) for item in value]
        return struct.pack("<I4sQ", 9, b"".join(items)[:4], len(items)) + b"".join(item[4:] for item in items)
    if isinstance(value, float):
        return struct.pack("<Id", 12, value)
    if isinstance(value, int) and abs(value) < 2**63:
        return struct.pack("<I?", 7, value) if isinstance(value, bool) else struct.pack("<Iq", 11, value)
    text = str(value).encode(errors="surrogatepass")
    return struct.pack("<IQ", 8, len(text)) + text


def fuzz(readers, count, long):
    """`readers` has a function for each file, which reads the file's folder. Each case damages one file."""
    files = {path: path.read_bytes() for path in readers}
    for path, read in readers.items():
        read(path.parent)

    def case(draw):
        path = draw.choice(list(files))
        path.write_bytes(damaged(draw, path, files[path]))
        try:
            with contextlib.redirect_stderr(io.StringIO()):  # progress
                readers[path](path.parent)
        except LlmcError:
            return "refused"
        except BaseException as error:
            error.add_note(f"in {path.parent.name}/{path.name}")
            raise
        finally:
            path.write_bytes(files[path])
        return "read"

    with memory_cap(os.getpid()):
        outcomes = run_cases(case, count, long)
    assert outcomes["read"] and outcomes["refused"]


def holding(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def configure(folder):
    gen_config(str(folder), folder.with_name("out"), "q4f16_1")


def read_tensors(folder):
    convert_weight(str(folder), folder.with_name("out"), None if Checkpoint(str(folder)).importer else "q0f16")


def read_all(folder):
    read_tensors(folder)
    gen_config(str(folder), folder.with_name("out"), None)


@quick_and_long
def test_checkpoints(tmp_path, long):
    """Configs of each kind of family, indexes of shards, other makers' packings, and sentence-transformers' files."""
    import transformers

    from tests.compiler.families.test_families import CASES

    readers = {}
    for number, (model_type, shape, *_) in enumerate([*CASES.values(), *hybrids.CASES.values()][:: 1 if long else 5]):
        config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(tiny.SHAPE | shape))).to_dict()
        readers[holding(tmp_path / f"{number}-{model_type}", {"config.json": config}) / "config.json"] = configure
    for method in ("awq", "gptq"):
        folder = foreign.save(tmp_path / method, *foreign.packed(tiny.tiny_model(), method))
        tensors = load_file((folder / "model.safetensors").rename(folder / "shard.safetensors"))
        holding(folder, {"model.safetensors.index.json": {"weight_map": dict.fromkeys(tensors, "shard.safetensors")}})
        names = ("config.json", "model.safetensors.index.json", "shard.safetensors")
        readers |= {folder / name: read_tensors for name in names}
    for case, (packing, _) in [*mixed.CASES.items()][:: 1 if long else 5]:
        folder = foreign.save(tmp_path / case, *mixed.packed(packing, {"_proj": case})[1:])
        readers |= {folder / name: read_tensors for name in ("config.json", "model.safetensors")}
    pooled.save_embedder(tmp_path / "embedder", "bert", "mean", dense=True, prompts={"query": "Find: "})
    pooled.save_judge(tmp_path / "reranker", "qwen3")
    for folder in (tmp_path / "embedder", tmp_path / "reranker"):
        paths = (path for path in sorted(folder.rglob("*.json")) if "base" not in path.relative_to(folder).parts)
        readers |= {path: lambda _, folder=folder: read_all(folder) for path in paths if path.name != "tokenizer.json"}
    mlc_folder(tmp_path / "mlc", "q4f16_1")
    readers |= {tmp_path / "mlc/mlc-chat-config.json": configure, tmp_path / "mlc/tensor-cache.json": read_tensors}
    fuzz(readers, 300, long)


@quick_and_long
def test_gguf(tmp_path, long):
    """Every family, with one matrix in blocks, and both kinds of tokenizer."""
    readers, rng = {}, np.random.default_rng(0)
    for number, (case, (family, model_type, shape)) in enumerate([*ggufs.CASES.items()][:: 1 if long else 13]):
        model = tiny.tiny_model(model_type, **shape)
        blocks, _ = ggufs.random_blocks(("Q4_0", "Q8_0")[number % 2], (model.config.vocab_size, 128), rng)
        scores = [-float(token) for token in ggufs.tokenizer_keys()["tokenizer.ggml.token_type"]]
        keys = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": scores} if number % 2 else {}
        path = holding(tmp_path / case, {}) / "model.gguf"
        readers[ggufs.save(path, model, family, keys, {"token_embd.weight": blocks})] = read_all
    fuzz(readers, 80, long)


@quick_and_long
def test_tokenizers_and_templates(tmp_path, long):
    tiny.save_tokenizer(tmp_path / "json")
    model = json.loads((tmp_path / "json/tokenizer.json").read_text())["model"]
    settings = json.loads((tmp_path / "json/tokenizer_config.json").read_text())
    added = {"added_tokens_decoder": {"480": {"content": "<|im_start|>"}, "482": {"content": "<|im_end|>"}}}
    ranks = [bytes([byte]) for byte in range(256)] + [b"th", b"the", b" the"]
    forms = {
        "json": {
            "generation_config.json": {"eos_token_id": [2, 0], "temperature": 0.7, "top_k": 20},
            "special_tokens_map.json": {"eos_token": {"content": "<|im_end|>"}, "additional_special_tokens": ["the"]},
            "chat_template.jinja": tiny.CHAT_TEMPLATE.encode(),
        },
        "sentencepiece": {
            "tokenizer.model": sentencepiece_bytes(),
            "tokenizer_config.json": settings | added | {"tokenizer_class": "LlamaTokenizer"},
        },
        "tiktoken": {
            "tokenizer.model": b"".join(b"%s %d\n" % (base64.b64encode(one), at) for at, one in enumerate(ranks)),
            "tokenizer_config.json": settings | added,
        },
        "merges": {
            "vocab.json": model["vocab"],
            "merges.txt": "\n".join(map(" ".join, model["merges"])).encode(),
            "added_tokens.json": {"<|im_end|>": 2},
        },
    }
    readers = {path: configure for name, files in forms.items() for path in holding(tmp_path / name, files).iterdir()}
    for name in forms:
        holding(tmp_path / name, {"config.json": tiny.SHAPE | {"model_type": "llama"}})
    fuzz(dict(sorted(readers.items())), 150, long)


def read_config(folder):
    InputProcessor(folder, ModelConfig.load(folder))


def read_weights(folder):
    with open_weights(Compiled(folder=folder, library=folder / "lib.so"), False, 0, 1) as weights:
        for name in StoredWeights(folder).entries:
            weights[name]


@quick_and_long
def test_what_llmc_stores(build, tmp_path, long):
    """Configs, weights, heads and libraries, of this release and of format 1, and the adapters that join them."""
    built, readers = build(), {}
    for source in (built.folder, FORMAT_1 / "gptq", FORMAT_1 / "gemma3", FORMAT_1 / "smolvlm"):
        folder = shutil.copytree(source, tmp_path / source.name)
        readers |= {folder / "llmc-config.json": read_config, folder / "weights.safetensors": read_weights}
    readers[tmp_path / built.folder.name / "tokenizer.json"] = read_config
    readers[shutil.copytree(FORMAT_1 / "medusa", tmp_path / "medusa") / "llmc-heads.json"] = HeadsConfig.find
    for name in "ab":  # twice, for a larger share of the cases
        library = holding(tmp_path / name, {"lib.so": built.library.read_bytes()}) / "lib.so"
        readers[library] = lambda folder: read_metadata(folder / "lib.so")
    adapter = some_adapter(tmp_path / "adapter")
    readers |= dict.fromkeys(
        sorted(adapter.iterdir()), lambda folder: convert_adapter(str(folder), built.folder, tmp_path / "out")
    )
    fuzz(readers, 200, long)


def some_adapter(folder):
    """In PEFT's form, for the tiny model."""
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "use_rslora": False, "target_modules": ["q_proj"]}
    config |= {"rank_pattern": {r"1\.self_attn\.q_proj": 4}, "alpha_pattern": {"q_proj": 2}, "modules_to_save": None}
    width, name = tiny.SHAPE["hidden_size"], "base_model.model.model.layers.1.self_attn.q_proj.lora_{}.weight"
    factors = {name.format(part): np.full(shape, 0.01, "f4") for part, shape in [("A", (4, width)), ("B", (width, 4))]}
    return holding(folder, {"adapter_config.json": config, "adapter_model.safetensors": save(factors)})


@quick_and_long
def test_images(tmp_path, long):
    picture, readers = Image.open(FORMAT_1 / "picture.png").convert("RGBA").resize((24, 16)), {}
    text, exif = PngImagePlugin.PngInfo(), Image.Exif()
    text.add_text("history", "a" * 100, zip=True)
    text.add_itxt("note", "é")
    exif[0x0112] = 6  # the orientation
    for name, mode in [("a.png", "RGBA"), ("b.png", "P"), ("c.jpg", "RGB"), ("d.webp", "RGBA"), ("e.gif", "P")]:
        picture.convert(mode).save(path := tmp_path / name, pnginfo=text, exif=exif)
        readers[path] = lambda folder, path=path: ImageSource(path, "the image").decode()
    fuzz(readers, 200, long)
