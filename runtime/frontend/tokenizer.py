"""Text to token ids, and each token's bytes."""

import copy
import functools
import itertools
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import tokenizers

from llmc.config import TOKENIZER_FILE
from llmc.errors import explained
from llmc.files import read_text
from llmc.runtime.frontend.text_stream import TextStream
from llmc.runtime.messages.request import RequestError

BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
BLOCK_CHARACTERS = 1 << 16
BATCH_CHARACTERS = 1 << 19  # that are encoded at once, which bounds the memory that many texts take


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as U+0100 and up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + index): byte for index, byte in enumerate(others)}


BYTE_OF = _byte_alphabet()


class Tokenizer:
    """The base class serves a model with no tokenizer file: it encodes nothing, and writes tokens as their numbers."""

    drops_first_space = False  # whether encoding puts a space before a text, which decoding takes off again

    def __init__(self) -> None:
        self.controls: dict[str, int] = {}  # special tokens, such as <|im_end|>
        self.added: dict[str, int] = {}  # every token that is matched whole, the special ones included
        self.piece: Callable[[int], bytes] = functools.cache(self._piece)  # a token's bytes in the middle of a text

    @functools.cached_property
    def control_pattern(self) -> re.Pattern[str]:
        return any_of(self.controls)

    @functools.cached_property
    def control_ids(self) -> frozenset[int]:
        return frozenset(self.controls.values())

    @functools.cached_property
    def control_initials(self) -> frozenset[str]:
        return frozenset(control[:1] for control in self.controls)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        raise RequestError("This model has no tokenizer, so a prompt must be a list of token ids.", "prompt")

    def encode_with_typed(self, parts: list[str]) -> list[int]:
        """Encode the parts as one text. Those at odd indices are control strings from a user, and stay text."""
        return self.encode("".join(parts), add_special_tokens=False)

    def starts(self, text: str) -> list[int]:
        """The character at which each token of a completion's prompt starts."""
        return []

    def fewest_tokens(self, text: str, enough: int) -> int:
        """A lower bound on the text's tokens, which stops counting past `enough`.

        Encoding a text whole takes about a hundred times its size in memory, and a second for each megabyte.
        """
        return 0

    def decode(self, tokens: Iterable[int]) -> str:
        text = b"".join(map(self.piece, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self.drops_first_space else text

    def starts_of_ids(self, tokens: Iterable[int]) -> list[int]:
        """The character of `decode(tokens)` at which each token starts."""
        stream, starts = TextStream(drop_first_space=self.drops_first_space), []
        for token in tokens:
            starts.append(stream.characters)
            stream.feed(self.piece(token))
        return starts

    def _piece(self, token: int) -> bytes:
        return b" %d" % token


class FileTokenizer(Tokenizer):
    """A tokenizer.json. Any thread may use it, and encoding releases the GIL."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._inner = self._read(path)
        self._added_tokens = self._inner.get_added_tokens_decoder()
        self.added = {token.content: index for index, token in self._added_tokens.items()}
        self.controls = {token.content: index for index, token in self._added_tokens.items() if token.special}
        self._decoder = self._inner.decoder
        stages = self._decoder.__getstate__() if self._decoder else b""
        self._byte_level, self._byte_fallback = b'"ByteLevel"' in stages, b'"ByteFallback"' in stages
        self.drops_first_space = not self._byte_level and (not self._decoder or self._decoder.decode(["▁a"]) == "a")

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return _encode(self._inner, text, add_special_tokens)

    def encode_with_typed(self, parts: list[str]) -> list[int]:
        if len(parts) == 1:
            return self.encode(parts[0], add_special_tokens=False)
        inner, alias_of, token_of = self._aliased
        text = "".join(
            part if index % 2 else self.control_pattern.sub(lambda match: alias_of[match[0]], part)
            for index, part in enumerate(parts)
        )
        return [token_of.get(token, token) for token in _encode(inner, text, False)]

    def encode_each(self, inputs: Sequence[tuple[str, ...]], most: int | None) -> Iterator[tuple[list[int], list[int]]]:
        """Ids and token types, of texts or pairs. Beyond `most` tokens, the longer of a pair is cut first."""
        given = [texts[0] if len(texts) == 1 else texts for texts in inputs]
        longest = max((sum(map(len, texts)) for texts in inputs), default=0)
        size = max(1, BATCH_CHARACTERS // (longest + 1))
        batches = (self._inner.encode_batch_fast(given[at : at + size]) for at in range(0, len(given), size))
        for encoding in itertools.chain.from_iterable(batches):
            ids, types = encoding.ids, encoding.type_ids
            if most is not None and len(ids) > most:
                kept = _truncated(encoding.sequence_ids, most)
                ids, types = [ids[index] for index in kept], [types[index] for index in kept]
            yield ids, types

    def head(self, text: str, tokens: int) -> str:
        """The start of the text that has so many tokens."""
        offsets = self._inner.encode_batch([text], add_special_tokens=False)[0].offsets
        return text if len(offsets) <= tokens else text[: offsets[tokens][0]]

    def starts(self, text: str) -> list[int]:
        return [start for start, _ in self._inner.encode_batch([text])[0].offsets]

    def fewest_tokens(self, text: str, enough: int) -> int:
        if len(text) <= max(2 * BLOCK_CHARACTERS, 8 * enough):  # likely to fit, or else cheap
            return 0
        count = 0
        for start in range(0, len(text) - BLOCK_CHARACTERS, BLOCK_CHARACTERS):
            if (least := count + (len(text) - start) // self._longest_piece) > enough:
                return least
            # The cuts add a few tokens.
            count += len(self.encode(text[start : start + BLOCK_CHARACTERS], add_special_tokens=False)) * 9 // 10
        return count

    @functools.cached_property
    def _longest_piece(self) -> int:
        return max(len(self._inner.id_to_token(token) or "") for token in range(self._inner.get_vocab_size()))

    @functools.cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[int | None, int]]:
        """A copy that reads control strings as text, and has the control tokens under random aliases."""
        inner, secret = copy.deepcopy(self._inner), secrets.token_hex(16)
        inner.encode_special_tokens = True
        alias_of = {content: f"<{secret}{index}>" for content, index in self.controls.items()}
        inner.add_tokens(
            [
                tokenizers.AddedToken(
                    alias_of[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
                )
                for token in self._added_tokens.values()
                if token.special
            ]
        )
        token_of = {inner.token_to_id(alias): self.controls[content] for content, alias in alias_of.items()}
        return inner, alias_of, token_of

    @staticmethod
    def _read(path: Path) -> tokenizers.Tokenizer:
        text = read_text(path)
        with explained(lambda error: f"cannot load {path}: {error}. Run `llmc gen_config` again."):
            inner = tokenizers.Tokenizer.from_str(text)
        inner.no_truncation()
        inner.no_padding()
        return inner

    def _piece(self, token: int) -> bytes:
        piece = self._inner.id_to_token(token)
        if piece is None:
            return b""
        if token in self._added_tokens and (self._byte_level or self._added_tokens[token].special):
            return self._added_tokens[token].content.encode()
        if self._byte_level:
            return bytes(map(BYTE_OF.__getitem__, piece)) if BYTE_OF.keys() >= set(piece) else piece.encode()
        if self._byte_fallback and (match := BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        # After another piece, since decoders treat the first specially.
        return (self._decoder.decode(["a", piece])[1:] if self._decoder else " " + piece).encode()


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `strings` at a place, and nothing if there are none.

    It branches as a trie does. A plain list of thousands would be tried one by one at each `<`, with the GIL held.
    """

    def branches(endings: list[str]) -> str:
        shared = os.path.commonprefix(endings)  # noqa: RUF071
        rests = [ending[len(shared) :] for ending in endings]
        groups = [branches(list(group)) if first else "" for first, group in itertools.groupby(rests, lambda s: s[:1])]
        return re.escape(shared) + (f"(?:{'|'.join(reversed(groups))})" if len(groups) > 1 else "")

    return re.compile(branches(ordered) if (ordered := sorted(set(strings))) else "(?!)")


def _truncated(owners: list[int | None], most: int) -> list[int]:
    """The places to keep, given which text each is from. Special tokens are from neither, and all stay."""
    places = [[index for index, owner in enumerate(owners) if owner == text] for text in (None, 0, 1)]
    shorter, longer = sorted(places[1:], key=len)
    room = max(0, most - len(places[0]))
    shorter = shorter[: room // 2]
    return sorted(places[0] + shorter + longer[: room - len(shorter)])


def _encode(inner: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"The prompt has half a surrogate pair at character {error.start}.", "prompt") from error
    return inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids  # the batch form frees the GIL


def load_tokenizer(folder: Path) -> Tokenizer:
    path = folder / TOKENIZER_FILE
    return FileTokenizer(path) if path.exists() else Tokenizer()
