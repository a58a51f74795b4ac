"""Byte-level BPE tokenizers that come without a tokenizer.json: a tiktoken file, or vocab.json with merges.txt."""

import base64
import re
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from llmc.errors import LlmcError, explained
from llmc.files import read_json, read_text

# How GLM-4 and Llama 3 cut text into words. Qwen's differs only in taking digits one at a time.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Printable bytes stand for themselves; the others take the code points from 256 up.
_HIDDEN_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_SPELLING = {byte: 0x100 + index for index, byte in enumerate(_HIDDEN_BYTES)}


def is_tiktoken(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/=]+ \d+\r?\n", file.read(256)))


def read_tiktoken(path: Path) -> Tokenizer:
    """Each line is a token in base 64, and its rank."""
    try:
        lines = [line.split() for line in read_text(path).splitlines() if line]
        ranks = {base64.b64decode(token).decode("latin-1").translate(_SPELLING): int(rank) for token, rank in lines}
        if len({rank for rank in ranks.values() if 0 <= rank < 2**32}) < len(ranks):
            raise ValueError("a rank is repeated, or is no token id")
    except ValueError as error:
        raise LlmcError(f"{path} is a damaged tiktoken file. Download it again.") from error
    cuts = (
        (token[:cut], token[cut:]) for token in sorted(ranks, key=ranks.__getitem__) for cut in range(1, len(token))
    )
    merges = [(left, right) for left, right in cuts if left in ranks and right in ranks]
    return _byte_level(models.BPE(ranks, merges, ignore_merges=True), WORDS)


def read_merges(vocabulary: Path, merges: Path, qwen: bool) -> Tokenizer:
    lines = [line for line in read_text(merges).split("\n") if line and not line.startswith("#version")]
    ids = read_json(vocabulary)
    with explained(lambda error: f"{merges} does not fit {vocabulary.name} ({error}). Download both again."):
        model = models.BPE(ids, [(left, right) for left, right in (line.split(" ") for line in lines)])
    tokenizer = _byte_level(model, WORDS.replace("{1,3}", "") if qwen else None)
    if qwen:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _byte_level(model: models.BPE, words: str | None) -> Tokenizer:
    """With no `words`, text is cut as GPT-2 cuts it."""
    tokenizer = Tokenizer(model)
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=words is None)
    tokenizer.pre_tokenizer = (
        pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(words), "isolated"), spell]) if words else spell
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
