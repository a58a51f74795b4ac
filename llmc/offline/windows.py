"""Runs windows of text through a compiled model, for calibration and for scoring."""

from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path

from llmc.config import TOKENIZER_FILE
from llmc.errors import LlmcError
from llmc.runtime.frontend.tokenizer import FileTokenizer
from llmc.runtime.messages.step import EngineLimits, SamplingParams, Span, pages_for


def folder_tokenizer(folder: Path, model: str) -> FileTokenizer:
    if not (folder / TOKENIZER_FILE).exists():
        raise LlmcError(f"{model} has no tokenizer, so it cannot read text. Add the checkpoint's tokenizer files.")
    return FileTokenizer(folder / TOKENIZER_FILE)


def opening_tokens(tokenizer: FileTokenizer) -> list[int]:
    """What the tokenizer puts before every text, such as Llama's <s>. Models do badly without it."""
    marked, plain = (tokenizer.encode("a", add_special_tokens=add) for add in (True, False))
    return marked[: marked.index(plain[0])] if plain and plain[0] in marked else []


def cut_windows(tokenizer: FileTokenizer, text: str, size: int, most: int) -> list[list[int]]:
    """Up to `most` whole windows from the start. As in llama.cpp, the opening tokens replace each one's first."""
    opening = opening_tokens(tokenizer)
    tokens = opening + tokenizer.encode(text[: 64 * size * most], add_special_tokens=False)
    starts = range(0, min(len(tokens) // size, most) * size, size)
    return [opening + tokens[start + len(opening) : start + size] for start in starts]


def chunks(window: Sequence[int], start: int, end: int, limits: EngineLimits, scored: bool = False) -> Iterator[Span]:
    """Spans that take window[start:end] through the model as a lone sequence, one to a step."""
    pages, most = array("i", range(pages_for(len(window)))), limits.prefill_chunk_size
    window_pages = limits.window_pages_for(pages)
    for first in range(start, end, most):
        last = min(first + most, end)
        targets = window[first + 1 : last + 1] if scored else ()
        yield Span(0, window[first:last], first, pages, SamplingParams(), window_pages, targets=targets)
