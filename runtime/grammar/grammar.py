"""Grammars, through llguidance: writing them from JSON schemas, checking them, and masking tokens by them."""

import contextlib
import functools
import json
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from llmc.config import ModelConfig
from llmc.files import read_text
from llmc.runtime.grammar.schema_limits import find_problem
from llmc.runtime.grammar.token_rules import AnyToken, BadWordsMatcher, BudgetMatcher, Narrowing
from llmc.runtime.messages.request import CANNOT_FOLLOW, EngineRequest, GrammarMatcher, RequestError

if TYPE_CHECKING:  # imported on first use: most servers never see a grammar
    from llguidance import LLMatcher, LLTokenizer

# One line with ordinary spacing. Given free whitespace, a model can spend all its tokens on blank lines.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
STACK_PER_CHARACTER = 2048  # bytes; the most deeply nested schemas take under 800
LEAST_STACK, MOST_STACK = 8 << 20, 512 << 20  # bytes; a schema at the size limit can need the most
MAX_GRAMMAR_BYTES = 1 << 20  # of all the schemas that one request has enforced
JSON_RULE = re.compile(r"%json\s*(?=\{)")
Result = TypeVar("Result")
_stack_size_lock = threading.Lock()


def json_rule(schema: dict[str, Any]) -> str:
    """The right side of a Lark rule that matches the JSON values of `schema`."""
    return "%json " + json.dumps(schema | {"x-guidance": JSON_STYLE})


def without_forcing_if_needed(grammar: str, added_tokens: Iterable[str]) -> str:
    """llguidance fast-forwards fixed text with the tokenizer's ids, which are not always that text's.

    They may hold an added token, which it then rejects, or spell other code points if the tokenizer normalizes.
    """
    if "\\u" in grammar or not grammar.isascii() or any(json.dumps(token)[1:-1] in grammar for token in added_tokens):
        return '%llguidance {"no_forcing": true}\n' + grammar
    return grammar


def too_large(param: str) -> RequestError:
    return RequestError(f"{param}: the schemas together are over the limit of {MAX_GRAMMAR_BYTES >> 20} MiB.", param)


def _on_deep_stack(grammar: str, work: Callable[[], Result]) -> Result:
    """llguidance recurses through `$ref`s, and a thousand that lead to one another overflow an ordinary stack."""
    size = min(LEAST_STACK + (STACK_PER_CHARACTER * len(grammar) >> 20 << 20), MOST_STACK)
    with ThreadPoolExecutor(1, "schema") as thread:
        with _stack_size_lock:
            before = threading.stack_size(size)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(before)
        return result.result()


def check_grammar(grammar: str, param: str, noun: str = "schema") -> None:
    from llguidance import LLMatcher

    if len(grammar) > MAX_GRAMMAR_BYTES:
        raise too_large(param)
    problem = find_problem(_schemas_in(grammar))
    if not problem:
        failed, messages = _on_deep_stack(grammar, lambda: LLMatcher.validate_grammar_with_warnings(grammar))
        problem = _summary(messages[0]) if failed else None
    if problem is not None:
        raise RequestError(f"{param}: the {noun} cannot be enforced: {problem}", param)


def _schemas_in(grammar: str) -> list[dict[str, Any]]:
    """Up to the first that is not JSON, which llguidance will name."""
    schemas, end = [], 0
    with contextlib.suppress(ValueError, RecursionError):
        while found := JSON_RULE.search(grammar, end):
            schema, end = json.JSONDecoder().raw_decode(grammar, found.end())
            schemas.append(schema)
    return schemas


def _summary(message: str) -> str:
    """Without llguidance's position, which is in a grammar of llmc's making. A regex's fault is on a later line."""
    first, *rest = re.sub(r"^at \d+\(\d+\): ", "", message).split("\n")
    return " ".join([first[:300], *(line[7:300] for line in rest if line.startswith("error: "))])


class LlguidanceMatcher:
    allows_all = False

    def __init__(self, compiled: "LLMatcher", output: Sequence[int], mask_bytes: int) -> None:
        self._compiled, self._output, self._mask_bytes = compiled, output, mask_bytes

    @functools.cached_property
    def _matcher(self) -> "LLMatcher":
        """Made when the sequence first runs, so that a long queue holds no copies."""
        matcher = self._compiled.deep_copy()
        matcher.consume_tokens(list(self._output))
        return matcher

    def mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        _check(self._matcher)
        return mask[: self._mask_bytes]

    def accept(self, token: int) -> bool:
        self._matcher.consume_token(token)
        _check(self._matcher)
        return self._matcher.is_stopped()

    def after(self, token: int) -> GrammarMatcher | None:
        copy = LlguidanceMatcher(self._matcher, (), self._mask_bytes)
        return None if copy.accept(token) else copy


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        cause = _summary(matcher.get_error()).replace("NoExtensionBias", "it allows no token here.")
        raise RequestError(f"{CANNOT_FOLLOW}{cause}")


class Grammars:
    """Makes grammar matchers for one model's vocabulary."""

    def __init__(self, tokenizer_file: Path, config: ModelConfig) -> None:
        self._tokenizer_file, self._config = tokenizer_file, config
        self._any_token = AnyToken(config.tokenizer_size)
        self._compile = functools.lru_cache(maxsize=32)(self._compile_uncached)

    def matcher(self, request: EngineRequest) -> GrammarMatcher:
        """One for all of a request's constraints, which has already accepted its `output`."""
        matcher: GrammarMatcher = self._any_token
        if request.grammar is not None:
            matcher = LlguidanceMatcher(self._compile(request.grammar), request.output, len(matcher.mask()))
        narrowings: list[Narrowing] = []
        if request.bad_words:
            narrowings.append(matcher := BadWordsMatcher(matcher, request.bad_words))
        if request.reasoning_budget:
            decode = self._tokenizer.decode_bytes
            narrowings.append(matcher := BudgetMatcher(matcher, request.reasoning_budget, lambda one: decode([one])))
        for narrowing in narrowings:
            for token in request.output:
                narrowing.advance(token)
        return matcher

    @functools.cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        size = self._config.tokenizer_size
        ends = [token for token in self._config.stop_token_ids if token < size]
        try:
            return LLTokenizer(read_text(self._tokenizer_file), size, ends or None)
        except (OSError, ValueError) as error:
            raise RequestError(f"{CANNOT_FOLLOW}this tokenizer will not do: {_summary(str(error))}") from error

    def _compile_uncached(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        matcher = _on_deep_stack(grammar, lambda: LLMatcher(self._tokenizer, grammar, log_level=0))
        _check(matcher)
        return matcher
