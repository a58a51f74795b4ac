"""The one form of a request below every protocol. The HTTP routes and `llmc.LLM` all build a `Prompt`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictInt

from llmc.runtime.frontend.conversation import Message, Tool
from llmc.runtime.frontend.validation import Count, Fields, at_most

MAX_N = 128
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 256
MAX_BIASES = 1024
MESSAGE_CHARACTERS = 64  # rendering a message takes as long as encoding so many
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS = 128

Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
Text = str | Sequence[int]  # to continue: a string, or its token ids
BadWord = Annotated[str, Field(max_length=MAX_BAD_WORD_CHARACTERS, pattern=r"\S")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Sampling(Fields):
    """How many choices to generate, how to sample their tokens, and when to stop."""

    n: StrictInt = Field(1, ge=1, le=MAX_N)
    max_tokens: Count | None = None
    min_tokens: Count = 0
    seed: StrictInt | None = None
    temperature: float | None = Field(None, ge=0, le=2)  # None, here and below: the checkpoint's default
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: StrictInt | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], at_most(MAX_BIASES)] = Field({})
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS), BeforeValidator(_listed)] = Field([])
    stop_token_ids: list[StrictInt] = Field([], max_length=MAX_STOP_TOKENS)
    ignore_eos: bool = False
    bad_words: list[BadWord] = Field([], max_length=MAX_BAD_WORDS)
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False


@dataclass(frozen=True, slots=True)
class Lark:
    """A grammar, in llguidance's dialect."""

    source: str


OutputFormat = dict[str, Any] | Lark  # a JSON schema, or a grammar
ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True, slots=True)
class Reasoning:
    """How much the model is to think before it answers. A model that cannot think has nothing to change."""

    enabled: bool | None = None  # None: as the template has it
    effort: Effort | None = None
    budget: int | None = None  # tokens
    always_apart: bool = False  # from the answer, even for a family whose reasoning is otherwise left in the text


@dataclass(frozen=True, slots=True)
class Conversation:
    """Messages to answer, and how the chat template renders them."""

    messages: Sequence[Message]
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning: Reasoning = Reasoning()


@dataclass(frozen=True, slots=True)
class ToolUse:
    """The tools that a conversation offers, and which calls its answer may or must make."""

    offered: Sequence[Tool] = ()  # all are shown to the model, whatever the choice
    choice: Literal["none", "auto", "required"] | Tool = "auto"  # a Tool: exactly one call, of that one
    parallel: bool = True  # whether an answer may hold several calls


@dataclass(frozen=True, slots=True)
class Prompt:
    content: Conversation | Sequence[Text]  # one conversation, or a batch of texts with `sampling.n` choices each
    sampling: Sampling = field(default_factory=Sampling.model_construct)
    tools: ToolUse = ToolUse()
    output_format: OutputFormat | None = None  # that the answer must follow
    top_logprobs: int | None = None  # None: no logprobs; 0: only the sampled token's
    stop_token_logprob: bool = True  # whether the tokens of a stop, which is not in the text, have logprobs too
    format_param: str = "response_format"  # the field that gave `output_format`, for errors
    adapter: str | None = None  # the name of a LoRA adapter

    # For texts only:
    echo: bool = False  # each choice starts with its text, which is scored if logprobs are wanted
    add_special_tokens: bool = True  # what the tokenizer puts around a string, such as <s>

    @property
    def characters(self) -> int:
        """The work to prepare a conversation, in characters of text. A template may visit each pair of messages."""
        messages = self.content.messages if isinstance(self.content, Conversation) else ()
        return sum(len(message.text) + MESSAGE_CHARACTERS for message in messages) + len(messages) ** 2

    @property
    def images(self) -> list[object]:
        messages = self.content.messages if isinstance(self.content, Conversation) else ()
        return [image for message in messages for image in message.images]
