"""Every format of tool calls and of reasoning, by name. A chat template gets the first whose signs it has."""

from collections.abc import Mapping
from typing import TypeVar

from llmc.runtime.frontend.parsers import deepseek, gemma4, glm, granite, harmony, hermes, llama3, mistral, phi4, think
from llmc.runtime.frontend.parsers.qwen3_xml import Qwen3Xml
from llmc.runtime.frontend.parsers.reasoning import ReasoningFormat
from llmc.runtime.frontend.parsers.tool_format import ToolFormat

Format = TypeVar("Format", ToolFormat, ReasoningFormat)

TOOL_FORMATS: dict[str, ToolFormat] = {
    "qwen3_xml": Qwen3Xml(),
    "glm": glm.Glm(),
    "hermes": hermes.Hermes(),
    "llama3": llama3.Llama3(),
    "ministral": mistral.Ministral(),
    "mistral": mistral.Mistral(),
    "deepseek": deepseek.DeepSeek(),
    "gemma4": gemma4.Gemma4(),
    "harmony": harmony.Harmony(),
    "phi4": phi4.Phi4(),
    "granite": granite.Granite(),
}
REASONING_FORMATS: dict[str, ReasoningFormat] = {
    "harmony": harmony.HarmonyReasoning(),
    "gemma4": gemma4.Gemma4Reasoning(),
    "mistral": mistral.MistralReasoning(),
    "granite": granite.GraniteReasoning(),
    "think": think.Think(),
}
# vLLM's names for the same formats.
TOOL_ALIASES = {"qwen3_coder": "qwen3_xml", "llama3_json": "llama3", "openai": "harmony", "phi4_mini_json": "phi4"}
TOOL_ALIASES |= {"glm45": "glm", "glm47": "glm", "deepseek_v31": "deepseek", "granite4": "hermes"}
REASONING_ALIASES = {"openai_gptoss": "harmony"}
REASONING_ALIASES |= dict.fromkeys(
    ("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "glm47", "nemotron_v3", "olmo3"), "think"
)
# Models stray from each of these formats into the other, so unless a grammar prevents that, both are read.
STRAYS = {TOOL_FORMATS["hermes"]: TOOL_FORMATS["llama3"], TOOL_FORMATS["llama3"]: TOOL_FORMATS["hermes"]}


def format_of(template: str, formats: Mapping[str, Format]) -> str | None:
    return next((name for name, one in formats.items() if all(sign in template for sign in one.signs)), None)
