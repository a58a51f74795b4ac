"""Mistral: Llama with a sliding window."""

from llmc.architecture import Architecture
from llmc.compiler.families import llama
from llmc.compiler.families.family import Family
from llmc.compiler.families.settings import Settings


def read(config: Settings, context: int) -> Architecture:
    return llama.read_llama_like(config, context, windows=llama.read_windows(config, lambda layer: True))


MISTRAL = Family(
    read, llama.WEIGHTS, defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
)
