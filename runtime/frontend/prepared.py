"""A `Prompt` once it has been checked and tokenized."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llmc.runtime.frontend.detokenizer import Detokenizer
from llmc.runtime.messages.request import EngineRequest


@dataclass(frozen=True, slots=True)
class Echo:
    text: str
    starts: Sequence[int]  # the character at which each token starts; empty unless logprobs are wanted


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    engine_requests: list[EngineRequest]  # one for each choice: text by text, `n` for each
    n: int
    new_detokenizer: Callable[[], Detokenizer]  # each choice needs its own
    echoes: Sequence[Echo] = ()  # one for each text, or none
    stop_token_logprob: bool = True
    grammar_param: str = "response_format"  # the field to blame if the engine cannot follow the grammar
    pixel_bytes: int = 0  # of its images' tiles, which are kept until it ends
