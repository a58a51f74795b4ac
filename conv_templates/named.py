"""The templates that `--conv-template` chooses among: those in this folder, or a Jinja file."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from llmc.errors import LlmcError
from llmc.files import read_json, read_text

# Each file's name, and what ends the assistant's turn besides the model's own end-of-text tokens.
STOPS: dict[str, tuple[str, ...]] = {
    "LM": (),
    "chatglm2": (),
    "chatglm3": ("<|user|>", "<|observation|>"),
    "chatml": ("<|im_end|>",),
    "deepseek-r1": (),
    "gemma": ("<end_of_turn>",),
    "glm-4": ("<|endoftext|>", "<|user|>", "<|observation|>"),
    "internlm2": ("<|im_end|>",),
    "llama-2": (),
    "llama-3": ("<|eot_id|>", "<|end_of_text|>"),
    "mistral": (),
    "phi-3": ("<|end|>", "<|endoftext|>"),
    "phi-4": ("<|im_end|>",),
    "qwen2": ("<|im_end|>", "<|endoftext|>"),
    "qwen3": ("<|im_end|>", "<|endoftext|>"),
    "tinyllama": (),
    "vicuna": (),
}
# MLC-LLM's names.
ALIASES = {
    "chatml_nosystem": "chatml",
    "codellama_completion": "LM",
    "codellama_instruct": "llama-2",
    "deepseek_r1_llama": "deepseek-r1",
    "deepseek_r1_qwen": "deepseek-r1",
    "gemma3_instruction": "gemma",
    "gemma_instruction": "gemma",
    "glm": "chatglm2",
    "glm4": "glm-4",
    "gpt2": "LM",
    "hermes2_pro_llama3": "chatml",
    "hermes3_llama-3_1": "chatml",
    "llama-3_1": "llama-3",
    "mistral_default": "mistral",
    "neural_hermes_mistral": "chatml",
    "open_hermes_mistral": "chatml",
    "tinyllama_v1_0": "tinyllama",
    "vicuna_v1.1": "vicuna",
}
MLC_OPENING = "{%- set form = "  # of a template that is made from an MLC-LLM config


class Template(NamedTuple):
    name: str | None  # None for a checkpoint's own
    text: str
    stops: tuple[str, ...] = ()


def stated_template(settings: Mapping[str, Any]) -> str | None:
    """The one in a tokenizer_config.json or a chat_template.json."""
    text = settings.get("chat_template")
    if isinstance(text, list):  # several, by name
        named = {entry.get("name"): entry.get("template") for entry in text if isinstance(entry, dict)}
        text, for_tools = named.get("default"), named.get("tool_use")
        if isinstance(text, str) and isinstance(for_tools, str):
            return with_tool_use(text, for_tools)
    return text if isinstance(text, str) else None


def with_tool_use(default: str, for_tools: str) -> str:
    """One template that is `for_tools` if there are tools. Jinja drops a last newline, and one after a tag."""
    default, for_tools = (text.removesuffix("\n").removesuffix("\r") for text in (default, for_tools))
    return f"{{% if tools %}}\n{for_tools}{{%+ else %}}\n{default}{{%+ endif %}}"


def could_have_written(name: str, text: str) -> bool:
    """Whether `text` can be what `gen_config` wrote for the template of that name. It adds to some, for images."""
    if MLC_OPENING in text or Path(name).suffix in (".jinja", ".j2", ".json", ".txt"):
        return True  # there is nothing to compare it with
    return ALIASES.get(name, name) in STOPS and choose_template(name).text.strip() in text


def choose_template(choice: str) -> Template:
    name = ALIASES.get(choice, choice)
    if name in STOPS:
        return Template(choice, read_text(Path(__file__).with_name(f"{name}.jinja")), STOPS[name])
    path = Path(choice).expanduser()
    if path.suffix == ".json":  # it would pass for Jinja, and put its other keys in every prompt
        if not (text := stated_template(read_json(path))):
            raise LlmcError(f"{path} has no chat_template. Give a Jinja file, or a template's name.")
        return Template(path.name, text)
    if path.is_file() or "/" in choice or path.suffix in (".jinja", ".j2"):
        if not (text := read_text(path)).strip():
            raise LlmcError(f"{path} is empty. Give a Jinja file, or a template's name.")
        return Template(path.name, text)
    names = {known.lower(): known for known in (*ALIASES, *STOPS)}
    swapped = [name for name in names if sorted(name) == sorted(choice.lower())]  # which difflib ranks low
    close = difflib.get_close_matches(choice.lower(), swapped or names, 1)
    hint = f" Did you mean {names[close[0]]}?" if close else ""
    raise LlmcError(f"unknown template {choice!r}.{hint}\nGive a Jinja file, or one of {', '.join(STOPS)}.")
