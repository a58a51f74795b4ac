"""What the engine is asked to generate, and what it reports back. Integers only."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from llmc.errors import LlmcError
from llmc.runtime.messages.step import NO_ADAPTER, PAGE_TOKENS, EngineLimits, Pooled, SampledToken, SamplingParams, Tile

Finish = Literal["stop", "length"]
CANNOT_FOLLOW = "The grammar cannot be followed: "  # marks an error in the engine as the client's, so a 400


class RequestError(LlmcError):
    """One request was refused or has failed. `param` names the field at fault; `status` is HTTP's."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code


class PromptTooLong(RequestError):
    """Protocols word this in the way that their clients look for."""

    prompt_tokens: int  # perhaps only a lower bound
    longest: int  # the most tokens of prompt and answer together


class ReasoningBudget(NamedTuple):
    tokens: int  # between the opening and the closing
    opening: bytes  # what the output starts with if the model reasons; empty if the prompt has opened the reasoning
    closing: bytes
    closing_tokens: Sequence[int]  # forced when the budget is spent


class AdapterRef(NamedTuple):
    """A LoRA adapter that the engine has loaded."""

    slot: int
    identity: bytes  # starts the chain of page digests, so that only requests for the same adapter share a prefix


BASE_MODEL = AdapterRef(NO_ADAPTER, b"")


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One sequence to generate. With `output` and `scored` filled in, it resumes where another engine left off."""

    id: int
    prompt: Sequence[int]
    max_tokens: int  # `output` included; the context window and the cache may end it sooner
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stop_tokens: frozenset[int] = frozenset()
    min_tokens: int = 0  # stop tokens are banned until there are this many
    bias: Sequence[tuple[int, float]] = ()
    grammar: str | None = None
    output: Sequence[int] = ()
    scored: int | None = None  # how many prompt tokens, after the first, have logprobs; None if none are wanted
    tiles: Sequence[Tile] = ()  # in order. The prompt has each one's `content_ids` in its places.
    reasoning_budget: ReasoningBudget | None = None
    bad_words: Sequence[Sequence[int]] = ()  # runs of tokens that the output may not hold
    adapter: AdapterRef = BASE_MODEL
    pooled: Pooled | None = None  # with it `max_tokens` is 0, and the result is the request's one score

    @property
    def constrained(self) -> bool:
        """Whether it needs a `GrammarMatcher`."""
        return self.grammar is not None or bool(self.reasoning_budget or self.bad_words)


class GrammarMatcher(Protocol):
    """A grammar's state in one sequence."""

    @property
    def allows_all(self) -> bool:
        """Whether any tokens may follow from here on, so that the matcher can be dropped."""

    def mask(self) -> bytes:
        """The tokens allowed next, as `Span.mask`. Raises RequestError if the grammar cannot go on."""

    def accept(self, token: int) -> bool:
        """Move past `token`, and say whether nothing can follow it. Raises RequestError likewise."""

    def after(self, token: int) -> "GrammarMatcher | None":
        """A copy that has moved past `token`, or None if nothing can follow it. Raises RequestError likewise."""


class StepOutput(NamedTuple):
    """What one step brought, by request id, to be read in the order of these fields."""

    scores: list[tuple[int, list[Any]]]  # SampledTokens for the next prompt tokens, or a pooled vector's bytes
    tokens: list[
        tuple[int, int, SampledToken | None]
    ]  # a stop token is reported too; the sample, if logprobs are wanted
    finished: list[tuple[int, Finish]]
    failed: list[tuple[int, str]]


class SchedulerStats(NamedTuple):
    running: int = 0
    waiting: int = 0
    pages_held: int = 0
    preemptions: int = 0  # since the engine started, like those below
    drafted_tokens: int = 0  # that speculation had checked
    accepted_tokens: int = 0
    encoded_tiles: int = 0


def longest_sequence(limits: EngineLimits) -> int:
    """The most tokens that a prompt and its output can have together."""
    return min(limits.context_window_size, limits.pages * PAGE_TOKENS)


def check_fits(
    prompt_tokens: int, max_tokens: int, limits: EngineLimits, param: str, *, at_least: bool = False
) -> None:
    """Refuse a prompt that leaves no room for an answer. `at_least` says that the count is a lower bound."""
    longest = longest_sequence(limits)
    if prompt_tokens + min(max_tokens, 1) <= longest:
        return
    if longest == limits.context_window_size:
        holder, remedy = "context window", "raise context_window_size"
    else:
        holder, remedy = "KV cache", "give llmc more memory" if limits.memory_bound else "raise max_total_seq_length"
    error = PromptTooLong(
        f"The prompt has {'at least ' * at_least}{prompt_tokens} tokens, and the {holder} holds {longest}, "
        f"answer included. Shorten the prompt, or {remedy}.",
        param,
        code="context_length_exceeded",
    )
    error.prompt_tokens, error.longest = prompt_tokens, longest
    raise error
