"""A request, checked against the model and turned into orders. Nothing here touches the engine; any thread may call."""

import itertools
import secrets
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llmc.config import ModelConfig
from llmc.runtime.frontend.chat_prompt import ChatPrompts
from llmc.runtime.frontend.parsers.tool_calls import CLOSE, OPEN, call_rules
from llmc.runtime.frontend.requests import (
    MAX_CHOICES,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    Message,
    TokenizeRequest,
    Tool,
)
from llmc.runtime.frontend.tokenizer import FileTokenizer, load_tokenizer
from llmc.runtime.grammar.grammar import check_grammar, json_rule, spelling_out
from llmc.runtime.messages.request import EngineRequest, RequestError, check_fits, longest_sequence
from llmc.runtime.messages.step import EngineLimits, SamplingParams, Tile

GREEDY_BELOW = 1e-5  # a temperature; dividing by less could overflow the logits
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True, slots=True)
class Echo:
    text: str
    starts: Sequence[int]  # the character at which each token starts; empty unless logprobs are wanted


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    engine_requests: list[EngineRequest]  # prompt by prompt, `n` for each
    n: int
    stops: Sequence[str]
    silent: frozenset[int]  # tokens that add nothing to the text
    chat: bool = False
    echoes: list[Echo] = field(default_factory=list)  # one for each prompt, or none
    tool_names: Collection[str] = ()  # functions whose calls are looked for in the text
    many_calls: bool = True
    pixel_bytes: int = 0  # of its images' tiles, which are kept until it ends


class InputProcessor:
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self.tokenizer = load_tokenizer(folder)
        self._config = config
        self._prompts = ChatPrompts(folder, config, self.tokenizer)
        self._controls = frozenset(self.tokenizer.controls.values())
        self._ids = itertools.count()
        self._images = None
        if config.vision:
            from llmc.runtime.frontend.images.prompt import ImagePrompts

            self._images = ImagePrompts(config.vision, self.tokenizer)

    def completion(self, request: CompletionRequest, limits: EngineLimits) -> PreparedRequest:
        if (choices := len(request.prompt) * request.n) > MAX_CHOICES:
            raise RequestError(
                f"prompt: {choices} choices (prompts times n) exceed the limit, {MAX_CHOICES}.", "prompt"
            )
        grammar = self._grammar(request, None)
        engine_requests, echoes = [], []
        for prompt in request.prompt:
            if isinstance(prompt, str):
                check_fits(self.tokenizer.fewest_tokens(prompt), 0, limits, "prompt", at_least=True)
                tokens = self.tokenizer.encode(prompt, add_special_tokens=True)
            else:
                tokens = prompt
            scored = request.echo and request.logprobs is not None
            engine_requests += self._engine_requests(
                request, tokens, "prompt", limits, request.logprobs, grammar, scored=scored
            )
            if request.echo:
                echoes.append(self._echo(prompt, scored))
        return PreparedRequest(
            engine_requests, request.n, _stops(request), self._controls | engine_requests[0].stop_tokens, echoes=echoes
        )

    def chat(self, request: ChatRequest, limits: EngineLimits) -> PreparedRequest:
        for message in request.messages:
            check_fits(self.tokenizer.fewest_tokens(message.text), 0, limits, "messages", at_least=True)
        images = self._images_in(request.messages)
        parts = self._prompts.render(request.messages, request.tools, request.chat_template_kwargs)
        check_fits(self.tokenizer.fewest_tokens("".join(parts)), 0, limits, "messages", at_least=True)
        tokens, tiles = self._encode_chat(parts, images, limits)
        top_logprobs = request.top_logprobs if request.logprobs else None
        grammar = self._grammar(request, self._call_rules(request))
        end_strings, end_tokens = ([], []) if request.ignore_eos or grammar else self._end_of_turn()
        request = request.model_copy(update={"stop_token_ids": [*request.stop_token_ids, *end_tokens]})
        engine_requests = self._engine_requests(request, tokens, "messages", limits, top_logprobs, grammar, tiles=tiles)
        stops = _stops(request) + end_strings
        names = {tool.function.name for tool in request.tools} if request.tool_choice != "none" else set()
        markers = {self.tokenizer.added.get(marker) for marker in (OPEN, CLOSE) if names}
        silent = (self._controls - markers) | engine_requests[0].stop_tokens
        pixels = sum(len(tile.pixels) for tile in tiles)
        return PreparedRequest(
            engine_requests, request.n, stops, silent, True, [], names, request.parallel_tool_calls, pixels
        )

    def tokenize(self, request: TokenizeRequest, limits: EngineLimits) -> list[int]:
        if request.messages is None:
            return self.tokenizer.encode(request.prompt or "", add_special_tokens=request.add_special_tokens)
        images = self._images_in(request.messages)
        parts = self._prompts.render(
            request.messages,
            request.tools,
            request.chat_template_kwargs,
            add_generation_prompt=request.add_generation_prompt,
        )
        return self._encode_chat(parts, images, limits)[0]

    def detokenize(self, tokens: Sequence[int]) -> str:
        self._check_ids(tokens, "tokens")
        return self.tokenizer.decode(tokens)

    def _end_of_turn(self) -> tuple[list[str], list[int]]:
        """The config's `stop_strings`, as strings and as tokens.

        A control token never reaches the text, so a string that holds one could never match. It ends at that token.
        """
        strings, tokens, controls = [], [], self.tokenizer.controls
        for stop in filter(None, self._config.stop_strings):
            if held := [control for control in controls if control in stop]:
                tokens.append(controls[min(held, key=stop.index)])
            else:
                strings.append(stop)
        return strings, tokens

    def _images_in(self, messages: Sequence[Message]) -> list[object]:
        images = [image for message in messages for image in message.images]
        if images and not self._images:
            raise RequestError(
                "messages: this model takes only text, and a message has an image. Use InternVL or SmolVLM.", "messages"
            )
        return images

    def _encode_chat(
        self, parts: list[str], images: list[object], limits: EngineLimits
    ) -> tuple[list[int], Sequence[Tile]]:
        if not (images and self._images):
            return self.tokenizer.encode_with_typed(parts), ()
        return self._images.encode(
            parts, images, lambda fewest: check_fits(fewest, 0, limits, "messages", at_least=True)
        )

    def _engine_requests(
        self,
        request: GenerationRequest,
        tokens: Sequence[int],
        param: str,
        limits: EngineLimits,
        top_logprobs: int | None,
        grammar: str | None,
        *,
        scored: bool = False,
        tiles: Sequence[Tile] = (),
    ) -> list[EngineRequest]:
        longest = longest_sequence(limits)
        max_tokens = longest if request.max_tokens is None else request.max_tokens
        if not tokens:
            raise RequestError(f"{param}: the prompt has no tokens.", param)
        if request.min_tokens > max_tokens:
            raise RequestError(f"min_tokens: {request.min_tokens} is more than max_tokens, {max_tokens}.", "min_tokens")
        check_fits(len(tokens), max_tokens, limits, param)
        self._check_ids(tokens, param)
        self._check_ids(request.logit_bias, "logit_bias")
        self._check_ids(request.stop_token_ids, "stop_token_ids")
        ends = () if request.ignore_eos else self._config.stop_token_ids
        # Chosen here and not in the engine, so that a restart draws the same tokens.
        seed = secrets.randbits(63) if request.seed is None else request.seed % 2**63
        prompt = array("i", tokens)
        for tile in tiles:
            prompt[tile.start : tile.end] = tile.content_ids()
        return [
            EngineRequest(
                id=next(self._ids),
                prompt=prompt,
                max_tokens=min(max_tokens, longest),
                sampling=self._sampling(request, seed, choice, top_logprobs),
                stop_tokens=frozenset((*ends, *request.stop_token_ids)),
                min_tokens=request.min_tokens,
                bias=tuple(request.logit_bias.items()),
                grammar=grammar,
                scored=0 if scored else None,
                tiles=tiles,
            )
            for choice in range(request.n)
        ]

    def _sampling(self, request: GenerationRequest, seed: int, choice: int, top_logprobs: int | None) -> SamplingParams:
        temperature, top_p, top_k, min_p, repetition_penalty = (
            getattr(self._config.sampling if getattr(request, name) is None else request, name)
            for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
        )
        return SamplingParams(
            seed=seed,
            choice=choice,
            temperature=0.0 if temperature < GREEDY_BELOW or top_p == 0 else temperature,
            top_k=top_k if 0 < top_k < self._config.tokenizer_size else 0,
            top_p=top_p or 1.0,
            min_p=min_p,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=repetition_penalty,
            top_logprobs=top_logprobs,
        )

    def _check_ids(self, tokens: Collection[int], param: str) -> None:
        size = self._config.architecture.vocab_size
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < size:
                raise RequestError(f"{param}: token id {token} is outside the vocabulary, 0 to {size - 1}.", param)

    def _call_rules(self, request: ChatRequest) -> str | None:
        """Rules for the calls that the answer may be. With `auto` and free text, the model writes calls unaided."""
        choice, tools = request.tool_choice, request.tools
        formatted = request.response_format and request.response_format.wanted_schema() is not None
        if not tools or choice == "none" or (choice == "auto" and not formatted):
            return None
        if isinstance(choice, Tool):
            tools = [tool for tool in tools if tool.function.name == choice.function.name]
        schemas = {
            tool.function.name: {"type": "object"} | (tool.function.parameters or NO_PARAMETERS) for tool in tools
        }
        many = request.parallel_tool_calls and not isinstance(choice, Tool)
        return call_rules(schemas, self._prompts.tool_format, self.tokenizer.added, many)

    def _grammar(self, request: GenerationRequest, calls: str | None) -> str | None:
        schema = request.response_format.wanted_schema() if request.response_format else None
        if isinstance(request, ChatRequest) and calls and request.tool_choice != "auto":
            schema = None
        if schema is None and calls is None:
            return None
        param = "tools" if calls else "response_format"
        if not isinstance(self.tokenizer, FileTokenizer):
            raise RequestError(f"{param}: this model has no tokenizer, so it cannot follow a grammar.", param)
        if schema is None:
            grammar = f"start: calls\n{calls}"
        else:
            grammar = f"start: answer\nanswer: {json_rule(schema)}"
            check_grammar(grammar, "response_format")
            if calls:
                grammar = f"start: answer | calls\nanswer: {json_rule(schema)}\n{calls}"
        if calls:
            check_grammar(grammar, "tools")
        return spelling_out(grammar, self.tokenizer.added)

    def _echo(self, prompt: str | Sequence[int], scored: bool) -> Echo:
        if isinstance(prompt, str):
            return Echo(prompt, self.tokenizer.starts(prompt) if scored else ())
        return Echo(self.tokenizer.decode(prompt), self.tokenizer.starts_of_ids(prompt) if scored else ())


def _stops(request: GenerationRequest) -> list[str]:
    return [stop for stop in request.stop if stop]
