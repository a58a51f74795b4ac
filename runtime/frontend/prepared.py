"""A `Prompt` once it has been checked and tokenized."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llmc.runtime.frontend.detokenizer import Detokenizer
from llmc.runtime.messages.request import EngineRequest

# What things take in memory, rounded up from tracemalloc's figures.
CHOICE_BYTES = 4096  # its request, its state and its parsers
UPDATE_BYTES = 200  # a token that waits to be read
LOGPROB_BYTES = 200  # as an object, and then as JSON
NUMBER_BYTES = 64  # in a list or a pair


@dataclass(frozen=True, slots=True)
class Echo:
    text: str
    starts: Sequence[int]  # the character at which each token starts; empty unless logprobs are wanted


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    engine_requests: list[EngineRequest]  # one for each choice: text by text, `n` for each
    n: int
    new_detokenizer: Callable[[], Detokenizer] | None  # each choice needs its own; None if the model pools
    echoes: Sequence[Echo] = ()  # one for each text, or none
    stop_token_logprob: bool = True
    grammar_param: str = "response_format"  # the field to blame if the engine cannot follow the grammar
    pixel_bytes: int = 0  # of its images' tiles, which are kept until it ends
    adapter: str | None = None  # by name; it is given its slot when the request is submitted

    @property
    def echo_bytes(self) -> int:
        """What the choices take by each repeating its prompt."""
        scored = 1 + (self.engine_requests[0].sampling.top_logprobs or 0)
        return self.n * sum(8 * len(echo.text) + LOGPROB_BYTES * scored * len(echo.starts) for echo in self.echoes)

    @property
    def nbytes(self) -> int:
        """About what it takes while it waits, here and in the engine. Choices share all but their echoes."""
        first, prompts = self.engine_requests[0], self.engine_requests[:: self.n]
        numbers = 2 * len(first.bias) + len(first.stop_tokens) + sum(map(len, first.bad_words))
        shared = 8 * sum(len(one.prompt) for one in prompts) + 64 * len(first.grammar or "") + NUMBER_BYTES * numbers
        return shared + CHOICE_BYTES * len(self.engine_requests) + self.echo_bytes
