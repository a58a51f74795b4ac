"""A step's tokens, grouped by LoRA adapter as the kernels take them."""

from array import array
from collections.abc import Sequence

from llmc.abi import LORA_GROUP, LORA_TOKENS, lora_groups
from llmc.runtime.messages.step import NO_ADAPTER, Span


def pack_lora_groups(spans: Sequence[Span], tokens: int, slots: int) -> "array[int]":
    """LORA_GROUP records for a step that is padded to so many `tokens`."""
    members: dict[int, list[int]] = {}
    end = 0
    for span in spans:
        members.setdefault(span.adapter, []).extend(range(end, end := end + len(span.tokens)))
    members.setdefault(NO_ADAPTER, []).extend(range(end, tokens))

    words, at = array("i", [-1]) * (lora_groups(tokens, slots) * LORA_GROUP.words), 0
    for slot, own in members.items():
        for first in range(0, len(own), LORA_TOKENS):
            record = array("i", [slot, *own[first : first + LORA_TOKENS]])
            words[at : at + len(record)] = record
            at += LORA_GROUP.words
    return words
