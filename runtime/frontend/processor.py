"""Checks a `Prompt` against the model and turns it into engine requests. Thread-safe: it never touches the engine."""

import itertools
import secrets
from array import array
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from llmc.config import ModelConfig
from llmc.runtime.frontend.chat_prompt import ChatPrompts
from llmc.runtime.frontend.constraints import grammar_for
from llmc.runtime.frontend.detokenizer import Detokenizer
from llmc.runtime.frontend.parsers.registry import choose_tool_parser
from llmc.runtime.frontend.prepared import Echo, PreparedRequest
from llmc.runtime.frontend.prompt import Conversation, Prompt, Text
from llmc.runtime.frontend.text_stream import TextStream
from llmc.runtime.frontend.tokenizer import load_tokenizer
from llmc.runtime.messages.request import EngineRequest, RequestError, check_fits, longest_sequence
from llmc.runtime.messages.step import EngineLimits, SamplingParams, Tile

MAX_CHOICES = 2048  # texts times n
GREEDY_BELOW = 1e-5  # a temperature; dividing by less could overflow the logits

Encoded = tuple[Sequence[int], Sequence[Tile]]  # token ids, and the image tiles that lie among them


class InputProcessor:
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self.tokenizer = load_tokenizer(folder)
        self._config = config
        self._chat = ChatPrompts(folder, config, self.tokenizer)
        self._tool_parser = choose_tool_parser(self._chat.template or "")
        self._controls = frozenset(self.tokenizer.controls.values())
        self._end_of_turn = _split_stops(config.stop_strings, self.tokenizer.controls)
        self._ids = itertools.count()
        self._images = None
        if config.vision:
            from llmc.runtime.frontend.images.prompt import ImagePrompts

            self._images = ImagePrompts(config.vision, self.tokenizer)

    def prepare(self, prompt: Prompt, limits: EngineLimits) -> PreparedRequest:
        content, sampling = prompt.content, prompt.sampling
        texts = () if isinstance(content, Conversation) else content
        if (choices := len(texts) * sampling.n) > MAX_CHOICES:
            message = f"prompt: {choices} choices (prompts times n) exceed the limit, {MAX_CHOICES}."
            raise RequestError(message, "prompt")
        param = "prompt" if texts else "messages"

        def check_length(text: str) -> None:
            check_fits(self.tokenizer.fewest_tokens(text), 0, limits, param, at_least=True)

        grammar = grammar_for(prompt, self._tool_parser, self.tokenizer)
        # A text has no turn to end, and a grammar ends its answer itself: a marker inside it is only a value.
        stop_strings, stop_tokens = self._stops(prompt, at_end_of_turn=not texts and not grammar)
        engine_requests: list[EngineRequest] = []
        for one in _inputs(prompt):
            encoded = self._encode(one, prompt, limits, check_length)
            engine_requests += self._engine_requests(prompt, encoded, stop_tokens, grammar, limits, param)
        return PreparedRequest(
            engine_requests,
            sampling.n,
            self._detokenizer_factory(prompt, stop_strings, stop_tokens),
            [self._echo(text, prompt.top_logprobs is not None) for text in texts if prompt.echo],
            prompt.stop_token_logprob,
            "tools" if _callable_names(prompt) else "response_format",
            sum(len(tile.pixels) for tile in engine_requests[0].tiles),
        )

    def tokenize(self, prompt: Prompt, limits: EngineLimits) -> list[int]:
        """The ids that the model would read for a conversation or a single text, whether or not they fit."""
        (one,) = _inputs(prompt)
        return list(self._encode(one, prompt, limits, lambda _: None)[0])

    def detokenize(self, tokens: Sequence[int]) -> str:
        self._check_ids(tokens, "tokens")
        return self.tokenizer.decode(tokens)

    def _encode(
        self, content: Conversation | Text, prompt: Prompt, limits: EngineLimits, check_length: Callable[[str], None]
    ) -> Encoded:
        """`check_length` may refuse a text before time is spent on it: megabytes take seconds to encode."""
        if isinstance(content, str):
            check_length(content)
            return self.tokenizer.encode(content, add_special_tokens=prompt.add_special_tokens), ()
        if not isinstance(content, Conversation):
            return content, ()
        for message in content.messages:
            check_length(message.text)
        if (images := prompt.images) and not self._images:
            raise RequestError(
                "messages: this model takes only text, and a message has an image. Use InternVL or SmolVLM.", "messages"
            )
        parts = self._chat.render(
            content.messages,
            prompt.tools.offered,
            content.template_variables,
            add_generation_prompt=content.add_generation_prompt,
        )
        check_length("".join(parts))
        if not (images and self._images):
            return self.tokenizer.encode_with_typed(parts), ()
        return self._images.encode(
            parts, images, lambda fewest: check_fits(fewest, 0, limits, "messages", at_least=True)
        )

    def _stops(self, prompt: Prompt, *, at_end_of_turn: bool) -> tuple[list[str], frozenset[int]]:
        """The strings and the tokens that end a choice: the request's, and unless `ignore_eos`, the model's."""
        strings, tokens = [stop for stop in prompt.sampling.stop if stop], list(prompt.sampling.stop_token_ids)
        if not prompt.sampling.ignore_eos:
            tokens += self._config.stop_token_ids
            if at_end_of_turn:
                strings += self._end_of_turn[0]
                tokens += self._end_of_turn[1]
        return strings, frozenset(tokens)

    def _detokenizer_factory(
        self, prompt: Prompt, stop_strings: list[str], stop_tokens: frozenset[int]
    ) -> Callable[[], Detokenizer]:
        tokenizer, names, parallel = self.tokenizer, _callable_names(prompt), prompt.tools.parallel
        markers = {tokenizer.added.get(marker) for marker in self._tool_parser.text_markers if names}
        textless = (self._controls - markers) | stop_tokens
        # An answer is a new text. A continuation keeps the space that joins it to its prompt.
        drop_first_space = isinstance(prompt.content, Conversation) and tokenizer.drops_first_space

        def new_detokenizer() -> Detokenizer:
            parser = self._tool_parser(names, parallel=parallel) if names else None
            return Detokenizer(tokenizer, TextStream(stop_strings, drop_first_space=drop_first_space), textless, parser)

        return new_detokenizer

    def _engine_requests(
        self,
        prompt: Prompt,
        encoded: Encoded,
        stop_tokens: frozenset[int],
        grammar: str | None,
        limits: EngineLimits,
        param: str,
    ) -> list[EngineRequest]:
        """The `n` choices of one conversation or text. `param` is its name in errors."""
        (tokens, tiles), sampling, longest = encoded, prompt.sampling, longest_sequence(limits)
        max_tokens = longest if sampling.max_tokens is None else sampling.max_tokens
        if not tokens:
            raise RequestError(f"{param}: the prompt has no tokens.", param)
        if sampling.min_tokens > max_tokens:
            message = f"min_tokens: {sampling.min_tokens} is more than max_tokens, {max_tokens}."
            raise RequestError(message, "min_tokens")
        check_fits(len(tokens), max_tokens, limits, param)
        self._check_ids(tokens, param)
        self._check_ids(sampling.logit_bias, "logit_bias")
        self._check_ids(sampling.stop_token_ids, "stop_token_ids")
        # Chosen here and not in the engine, so that a restarted engine samples the same tokens.
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed % 2**63
        ids = array("i", tokens)
        for tile in tiles:
            ids[tile.start : tile.end] = tile.content_ids()
        return [
            EngineRequest(
                id=next(self._ids),
                prompt=ids,
                max_tokens=min(max_tokens, longest),
                sampling=self._sampling_params(prompt, seed, choice),
                stop_tokens=stop_tokens,
                min_tokens=sampling.min_tokens,
                bias=tuple(sampling.logit_bias.items()),
                grammar=grammar,
                scored=0 if prompt.echo and prompt.top_logprobs is not None else None,
                tiles=tiles,
            )
            for choice in range(sampling.n)
        ]

    def _sampling_params(self, prompt: Prompt, seed: int, choice: int) -> SamplingParams:
        sampling = prompt.sampling
        temperature, top_p, top_k, min_p, repetition_penalty = (
            getattr(self._config.sampling if getattr(sampling, name) is None else sampling, name)
            for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
        )
        return SamplingParams(
            seed=seed,
            choice=choice,
            temperature=0.0 if temperature < GREEDY_BELOW or top_p == 0 else temperature,
            top_k=top_k if 0 < top_k < self._config.tokenizer_size else 0,
            top_p=top_p or 1.0,
            min_p=min_p,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            repetition_penalty=repetition_penalty,
            top_logprobs=prompt.top_logprobs,
        )

    def _check_ids(self, tokens: Collection[int], param: str) -> None:
        size = self._config.architecture.vocab_size
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < size:
                raise RequestError(f"{param}: token id {token} is outside the vocabulary, 0 to {size - 1}.", param)

    def _echo(self, text: Text, scored: bool) -> Echo:
        if isinstance(text, str):
            return Echo(text, self.tokenizer.starts(text) if scored else ())
        return Echo(self.tokenizer.decode(text), self.tokenizer.starts_of_ids(text) if scored else ())


def _inputs(prompt: Prompt) -> Sequence[Conversation | Text]:
    return [prompt.content] if isinstance(prompt.content, Conversation) else prompt.content


def _callable_names(prompt: Prompt) -> set[str]:
    """The functions whose calls are looked for in the output."""
    return set() if prompt.tools.choice == "none" else {tool.function.name for tool in prompt.tools.offered}


def _split_stops(stops: Sequence[str], controls: dict[str, int]) -> tuple[list[str], list[int]]:
    """A control token never reaches the text, so a stop string that holds one is replaced by that token."""
    strings, tokens = [], []
    for stop in filter(None, stops):
        if held := [control for control in controls if control in stop]:
            tokens.append(controls[min(held, key=stop.index)])
        else:
            strings.append(stop)
    return strings, tokens
