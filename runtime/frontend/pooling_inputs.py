"""Turns the texts of a request to embed or rerank into token ids, as sentence-transformers does. Thread-safe."""

import re
import secrets
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from llmc.config import TEMPLATE_FILE, ModelConfig
from llmc.conv_templates import render
from llmc.errors import LlmcError
from llmc.files import read_text
from llmc.pooling import Pooling
from llmc.runtime.frontend.pooling_requests import EmbeddingRequest, PoolingRequest, RerankRequest, TextsRequest
from llmc.runtime.frontend.tokenizer import FileTokenizer, Tokenizer
from llmc.runtime.messages.request import RequestError
from llmc.runtime.messages.step import Pooled

CHARACTERS_PER_TOKEN = 100  # a text with more, for the tokens allowed, is too long without being read
_PROMPTS_FOR = {"query": ("query",), "document": ("document", "passage", "corpus")}


class Encoded(NamedTuple):
    tokens: "array[int]"
    pooled: Pooled


class _Limit(NamedTuple):
    tokens: int
    cuts: bool
    param: str

    def refusal(self, index: int, length: str) -> RequestError:
        place = self.param if self.param == "query" else f"{self.param}[{index}]"
        message = f"{place} has {length}, and the limit is {self.tokens} tokens."
        remedy = " Shorten it." if self.cuts else ' Shorten it, or send "truncate": true.'
        return RequestError(message + remedy, self.param, code="context_length_exceeded")


class PoolingInputs:
    def __init__(self, folder: Path, config: ModelConfig, pooling: Pooling, tokenizer: Tokenizer) -> None:
        self._config, self._pooling, self._any_tokenizer = config, pooling, tokenizer
        self._template = read_text(folder / TEMPLATE_FILE) if pooling.template else ""

    def encode(self, request: TextsRequest, longest: int) -> list[Encoded]:
        prompt, limit = self._prompt(request), _Limit(*request.most_tokens(longest), "input")
        if isinstance(request, RerankRequest):
            rows = self._pairs(request, prompt, limit := limit._replace(param="documents"))
        else:
            rows = self._texts(request, prompt, limit)
        skipped = 0 if self._pooling.pools_prompt or self._template or not prompt else self._prompt_tokens(prompt)
        given = request.documents if isinstance(request, RerankRequest) else request.input
        return [  # token ids get no prompt
            self._checked(index, *row, skipped if isinstance(given[index], str) else 0, limit)
            for index, row in enumerate(rows)
        ]

    @property
    def _tokenizer(self) -> FileTokenizer:
        if not isinstance(self._any_tokenizer, FileTokenizer):
            raise RequestError("This model has no tokenizer, so it takes only lists of token ids.", "input")
        return self._any_tokenizer

    def _prompt(self, request: PoolingRequest) -> str:
        prompts, name = self._pooling.prompts, request.prompt_name
        if name is None and isinstance(request, EmbeddingRequest) and request.input_type:
            return next((prompts[name] for name in _PROMPTS_FOR[request.input_type] if name in prompts), "")
        if name is not None and name not in prompts:
            known = f"It has {', '.join(prompts)}." if prompts else "It has none."
            raise RequestError(f"prompt_name: the model has no prompt {name[:64]!r}. {known}", "prompt_name")
        return prompts.get(name or self._pooling.default_prompt or "", "")

    def _prompt_tokens(self, prompt: str) -> int:
        """With the special tokens before it, but not one that would end the text."""
        tokens = self._tokenizer.encode(prompt, add_special_tokens=True)
        return len(tokens) - bool(tokens and tokens[-1] in self._tokenizer.control_ids)

    def _texts(self, request: EmbeddingRequest, prompt: str, limit: _Limit) -> Iterator[tuple[Sequence[int], int]]:
        """Each input's tokens, and how many are of the first type. Token ids are taken as they are."""
        if (request.prompt_name or request.input_type) and not all(isinstance(one, str) for one in request.input):
            raise RequestError("input: a prompt can be put only before text, not before token ids.", "input")
        texts = [_clipped(one, index, limit) for index, one in enumerate(request.input) if isinstance(one, str)]
        encoded: Iterator[tuple[Sequence[int], int]]
        if self._template:
            encoded = (self._templated({"user": text}, prompt, limit) for text in texts)
        else:
            encoded = self._plain([(prompt + text,) for text in texts], limit)
        for one in request.input:
            yield next(encoded) if isinstance(one, str) else (one[: limit.tokens] if limit.cuts else one, len(one))

    def _pairs(self, request: RerankRequest, prompt: str, limit: _Limit) -> Iterator[tuple[Sequence[int], int]]:
        query = _clipped(request.query, 0, limit._replace(param="query"))
        if not limit.cuts and (count := len(self._tokenizer.encode(query, add_special_tokens=False))) > limit.tokens:
            raise limit._replace(param="query").refusal(0, f"{count} tokens")
        documents = [_clipped(text, index, limit) for index, text in enumerate(request.documents)]
        if most := request.max_tokens_per_doc:
            documents = [self._tokenizer.head(text, most) for text in documents]
        if self._template:
            return (self._templated({"query": query, "document": text}, prompt, limit) for text in documents)
        return self._plain([(prompt + query, text) for text in documents], limit)

    def _plain(self, inputs: list[tuple[str, ...]], limit: _Limit) -> Iterator[tuple[Sequence[int], int]]:
        for tokens, types in self._tokenizer.encode_each(inputs, limit.tokens if limit.cuts else None):
            yield tokens, types.index(1) if 1 in types else len(tokens)

    def _templated(self, texts: dict[str, str], prompt: str, limit: _Limit) -> tuple[Sequence[int], int]:
        """`texts` are by role. Truncation shortens the last, and so leaves the template's own ending."""
        role = list(texts)[-1]
        while True:
            tokens = self._tokenizer.encode_with_typed(self._render(texts, prompt))
            if len(tokens) <= limit.tokens or not limit.cuts or not texts[role]:
                return tokens, len(tokens)
            own = len(self._tokenizer.encode(texts[role], add_special_tokens=False))
            shorter = self._tokenizer.head(texts[role], max(0, own - (len(tokens) - limit.tokens)))
            texts = texts | {role: shorter[: len(texts[role]) - 1]}

    def _render(self, texts: dict[str, str], prompt: str) -> list[str]:
        """In the parts that `encode_with_typed` takes: control strings in the texts stay text."""
        assert self._pooling.template
        in_parts, secret, typed = self._pooling.template.in_parts, str(secrets.randbits(128) | 1 << 127), list[str]()

        def placeholder(match: re.Match[str]) -> str:
            typed.append(match[0])
            return f"{secret}{len(typed) - 1:09d}"

        hidden = {role: self._tokenizer.control_pattern.sub(placeholder, text) for role, text in texts.items()}
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}
            for role, text in (({"system": prompt} if prompt else {}) | hidden).items()
        ]
        variables: dict[str, Any] = self._pooling.template.variables | self._config.template_tokens
        try:
            text = render(self._template, messages, **variables)
        except LlmcError as error:
            raise RequestError(f"{error}.") from error
        parts = re.split(secret + r"(\d{9})", text)
        parts[1::2] = [typed[int(number)] for number in parts[1::2]]
        return parts

    def _checked(self, index: int, tokens: Sequence[int], of_first_type: int, skipped: int, limit: _Limit) -> Encoded:
        arch, place = self._config.architecture, f"{limit.param}[{index}]"
        if len(tokens) > limit.tokens:
            raise limit.refusal(index, f"{len(tokens)} tokens{' with the query' * (limit.param == 'documents')}")
        length = len(tokens)
        while length > 1 and tokens[length - 1] == self._pooling.padding_token:
            length -= 1
        if length <= skipped:
            raise RequestError(f"{place} has no tokens.", limit.param)
        if min(tokens) < 0 or max(tokens) >= arch.vocab_size:
            raise RequestError(
                f"{place} has a token id outside the vocabulary, 0 to {arch.vocab_size - 1}.", limit.param
            )
        second = of_first_type if arch.token_types > 1 and self._pooling.types_tokens else length
        first = -1 if self._pooling.mode == "last" else skipped
        return Encoded(array("i", tokens[:length]), Pooled(first, second, arch.learned_positions))


def _clipped(text: str, index: int, limit: _Limit) -> str:
    most = limit.tokens * CHARACTERS_PER_TOKEN
    if len(text) > most and not limit.cuts:
        raise limit.refusal(index, f"{len(text)} characters")
    try:
        text[:most].encode()
    except UnicodeEncodeError as error:
        message = f"{limit.param}[{index}] has half a surrogate pair at character {error.start}."
        raise RequestError(message, limit.param) from error
    return text[:most]
