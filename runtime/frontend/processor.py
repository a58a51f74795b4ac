"""Checks a `Prompt` against the model and turns it into engine requests. Thread-safe: it never touches the engine."""

import dataclasses
import itertools
import logging
import secrets
from array import array
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from llmc.config import CONFIG_FILE, TEMPLATE_FILE, ModelConfig
from llmc.conv_templates.named import could_have_written
from llmc.runtime.frontend.answer_plan import AnswerPlan, budget_tokens, reasoning_variables
from llmc.runtime.frontend.chat_prompt import ChatPrompts
from llmc.runtime.frontend.chat_settings import INLINE_REASONING_FAMILIES, ChatSettings
from llmc.runtime.frontend.constraints import grammar_for
from llmc.runtime.frontend.pooling_inputs import PoolingInputs
from llmc.runtime.frontend.pooling_requests import TextsRequest
from llmc.runtime.frontend.prepared import Echo, PreparedRequest
from llmc.runtime.frontend.prompt import Conversation, Prompt, Text
from llmc.runtime.frontend.stops import Stops, detokenizer_factory, split_stops
from llmc.runtime.frontend.tokenizer import load_tokenizer
from llmc.runtime.messages.request import EngineRequest, ReasoningBudget, RequestError, check_fits, longest_sequence
from llmc.runtime.messages.step import EngineLimits, SamplingParams, Tile

log = logging.getLogger("llmc")

MAX_CHOICES = 2048  # texts times n
MAX_TOKENIZED_CHARACTERS = 4 << 20  # of a prompt that is only counted, and so need not fit the context
GREEDY_BELOW = 1e-5  # a temperature; dividing by less could overflow the logits


class Encoded(NamedTuple):
    tokens: Sequence[int]
    tiles: Sequence[Tile] = ()  # of the images that lie among them
    ending: str = ""  # the last part of a conversation's text


class InputProcessor:
    def __init__(self, folder: Path, config: ModelConfig, settings: ChatSettings | None = None) -> None:
        self.tokenizer = load_tokenizer(folder)
        self._config = config
        self._chat = chat = ChatPrompts(folder, config, self.tokenizer, settings)
        named = None if settings and settings.chat_template else config.conv_template
        if named and not could_have_written(named, chat.template or ""):
            log.warning(
                f"Note: conv_template in {CONFIG_FILE} is {named!r}, but chats follow {folder / TEMPLATE_FILE}, which "
                "differs. To change the template, use --chat-template, or `llmc gen_config --conv-template`."
            )
        self._inline = config.model_type in INLINE_REASONING_FAMILIES and not (settings and settings.reasoning_parser)
        self._ignores_reasoning = bool(settings and settings.reasoning_parser == "none")
        handovers = [stop for stop in chat.tool_format.stops if stop in self.tokenizer.added]
        self._end_of_turn = split_stops([*config.stop_strings, *chat.stops, *handovers], self.tokenizer.controls)
        self._ids = itertools.count()
        self._pooling = config.pooling and PoolingInputs(folder, config, config.pooling, self.tokenizer)
        self._images = None
        if config.vision:
            from llmc.runtime.frontend.images.prompt import ImagePrompts

            self._images = ImagePrompts(config.vision, self.tokenizer)

    def describe_chat(self) -> str:
        """For the start-up log."""
        chat = self._chat
        if pooling := self._config.pooling:
            return f"The model can {pooling.task} texts, and generates none."
        if chat.template is None:
            return "The model has no chat template."
        line = f"The tool-call parser is {chat.tool_parser}, and the reasoning parser is {chat.reasoning_parser}."
        if chat.reasoning_format and self._inline:
            line += (
                " Chat completions keep this family's reasoning in the content: --reasoning-parser auto separates it."
            )
        return line

    def prepare(self, prompt: Prompt, limits: EngineLimits) -> PreparedRequest:
        content, sampling = prompt.content, prompt.sampling
        texts = () if isinstance(content, Conversation) else content
        if (choices := len(texts) * sampling.n) > MAX_CHOICES:
            message = f"prompt: {choices} choices (prompts times n) exceed the limit, {MAX_CHOICES}."
            raise RequestError(message, "prompt")
        param = "prompt" if texts else "messages"

        def check_length(text: str) -> None:
            check_fits(self.tokenizer.fewest_tokens(text, longest_sequence(limits)), 0, limits, param, at_least=True)

        self._check_ids(sampling.logit_bias, "logit_bias")
        self._check_ids(sampling.stop_token_ids, "stop_token_ids")
        inputs = []
        for one in _inputs(prompt):
            encoded = self._encode(one, prompt, limits, check_length)
            self._check_prompt(encoded.tokens, prompt, limits, param)
            inputs.append(encoded._replace(tokens=array("i", encoded.tokens)))
        plan = self._plan(prompt, inputs[0].ending)
        stops = self._stops(plan)
        shared = {
            "stop_tokens": stops.tokens,
            "bias": tuple(sampling.logit_bias.items()),
            "grammar": grammar_for(plan, self.tokenizer, self._config.stop_token_ids),
            "reasoning_budget": self._reasoning_budget(plan),
            "bad_words": self._bad_words(sampling.bad_words),
        }
        return PreparedRequest(
            [request for encoded in inputs for request in self._engine_requests(prompt, encoded, limits, shared)],
            sampling.n,
            detokenizer_factory(plan, self.tokenizer, stops),
            [self._echo(text, prompt.top_logprobs is not None) for text in texts if prompt.echo],
            prompt.stop_token_logprob,
            "tools" if plan.enforced else prompt.format_param,
            sum(len(tile.pixels) for tile in inputs[0].tiles),
        )

    def prepare_pooled(self, request: TextsRequest, limits: EngineLimits) -> PreparedRequest:
        assert self._pooling
        inputs = self._pooling.encode(request, longest_sequence(limits))
        requests = [EngineRequest(next(self._ids), ids, 0, pooled=pooled) for ids, pooled in inputs]
        return PreparedRequest(requests, 1, None)

    def tokenize(self, prompt: Prompt, limits: EngineLimits) -> list[int]:
        """The ids that the model would read for a conversation or a single text, whether or not they fit."""
        (one,) = _inputs(prompt)

        def check_length(text: str) -> None:
            if isinstance(one, Conversation) and len(text) > MAX_TOKENIZED_CHARACTERS:
                message = f"messages: a prompt of over {MAX_TOKENIZED_CHARACTERS} characters is too long to count."
                raise RequestError(message, "messages", status=413)

        return list(self._encode(one, prompt, limits, check_length).tokens)

    def detokenize(self, tokens: Sequence[int], most_bytes: int | None = None) -> str:
        self._check_ids(tokens, "tokens")
        if most_bytes and sum(map(len, map(self.tokenizer.piece, tokens))) > most_bytes:
            raise RequestError(f"tokens: their text is over the limit of {most_bytes >> 20} MiB.", "tokens")
        return self.tokenizer.decode(tokens)

    def _encode(
        self, content: Conversation | Text, prompt: Prompt, limits: EngineLimits, check_length: Callable[[str], None]
    ) -> Encoded:
        """`check_length` may refuse a text before time is spent on it: megabytes take seconds to encode."""
        if isinstance(content, str):
            check_length(content)
            return Encoded(self.tokenizer.encode(content, add_special_tokens=prompt.add_special_tokens))
        if not isinstance(content, Conversation):
            return Encoded(content)
        for message in content.messages:
            check_length(message.text)
        if (images := prompt.images) and not self._images:
            why = "llmc does not run this model's vision tower, so it" if self._config.vision_left_out else "this model"
            problem = f"messages: {why} takes only text, and a message has an image. Use InternVL or SmolVLM."
            raise RequestError(problem, "messages")
        chat = self._chat
        switches = reasoning_variables(content.reasoning, chat.template or "")
        parts = chat.render(
            content.messages,
            prompt.tools.offered,
            {**switches, **content.template_variables},
            add_generation_prompt=content.add_generation_prompt,
            continue_final_message=content.continue_final_message,
        )
        check_length("".join(parts))
        if not (images and self._images):
            return Encoded(self.tokenizer.encode_with_typed(parts), (), parts[-1])
        tokens, tiles = self._images.encode(
            parts, images, lambda fewest: check_fits(fewest, 0, limits, "messages", at_least=True)
        )
        return Encoded(tokens, tiles, parts[-1])

    def _check_prompt(self, tokens: Sequence[int], prompt: Prompt, limits: EngineLimits, param: str) -> None:
        sampling = prompt.sampling
        max_tokens = longest_sequence(limits) if sampling.max_tokens is None else sampling.max_tokens
        if not tokens:
            raise RequestError(f"{param}: the prompt has no tokens.", param)
        if sampling.min_tokens > max_tokens:
            message = f"min_tokens: {sampling.min_tokens} is more than max_tokens, {max_tokens}."
            raise RequestError(message, "min_tokens")
        check_fits(len(tokens), max_tokens, limits, param)
        self._check_ids(tokens, param)

    def _plan(self, prompt: Prompt, ending: str) -> AnswerPlan:
        content, tools, form = prompt.content, self._chat.tool_format, self._chat.reasoning_format
        if not (form and isinstance(content, Conversation)):
            return AnswerPlan(prompt, tools)
        stage = form.stage_after(ending)
        if content.continue_final_message:
            begun = content.messages[-1].text
            if begun.rfind(form.opening) > begun.rfind(form.closing):
                stage = "inside"
            elif begun or form.answer_opening:
                return AnswerPlan(prompt, tools)
        plan = AnswerPlan(prompt, tools, form, stage, self._inline and not content.reasoning.always_apart)
        # Inline, a grammar leaves no room for reasoning, even where the prompt has opened it.
        return dataclasses.replace(plan, stage="after") if plan.inline and plan.structured else plan

    def _stops(self, plan: AnswerPlan) -> Stops:
        """The request's stop tokens and, unless `ignore_eos`, the model's tokens and strings."""
        sampling = plan.prompt.sampling
        if sampling.ignore_eos:
            return Stops((), frozenset(sampling.stop_token_ids))
        tokens = frozenset({*sampling.stop_token_ids, *self._config.stop_token_ids})
        # A text has no turn to end, and a structured answer ends by itself: a marker inside it is only a value.
        if plan.structured or not isinstance(plan.prompt.content, Conversation):
            return Stops((), tokens)
        return Stops(self._end_of_turn.strings, tokens | self._end_of_turn.tokens)

    def _reasoning_budget(self, plan: AnswerPlan) -> ReasoningBudget | None:
        content, form = plan.prompt.content, plan.reasoning_format
        if not isinstance(content, Conversation):
            return None
        if self._ignores_reasoning and content.reasoning.budget is not None:
            raise RequestError("A budget for reasoning cannot be kept, since the server has --reasoning-parser none.")
        if not form or plan.stage == "after":
            return None
        tokens = budget_tokens(content.reasoning, self._chat.template or "")
        if tokens is None:
            return None
        opening = "" if plan.stage == "inside" else form.opening
        token = self.tokenizer.added.get(form.closing)
        closing = self.tokenizer.encode(form.closing, add_special_tokens=False) if token is None else [token]
        return ReasoningBudget(tokens, opening.encode(), form.closing.encode(), closing)

    def _bad_words(self, words: Sequence[str]) -> list[Sequence[int]]:
        """Each word's tokens at the start of a text, and after a space."""
        spellings = dict.fromkeys(space + word.lstrip() for word in words for space in ("", " "))
        runs = [run for text in spellings if (run := self.tokenizer.encode(text, add_special_tokens=False))]
        return [run for run in runs if max(run) < self._config.tokenizer_size]

    def _engine_requests(
        self, prompt: Prompt, encoded: Encoded, limits: EngineLimits, shared: dict[str, Any]
    ) -> list[EngineRequest]:
        """The `n` choices of one conversation or text. `shared` has the fields that all the request's have alike."""
        sampling, longest = prompt.sampling, longest_sequence(limits)
        # Chosen here and not in the engine, so that a restarted engine samples the same tokens.
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed % 2**63
        ids = array("i", encoded.tokens)
        for tile in encoded.tiles:
            ids[tile.start : tile.end] = tile.content_ids()
        return [
            EngineRequest(
                id=next(self._ids),
                prompt=ids,
                max_tokens=longest if sampling.max_tokens is None else min(sampling.max_tokens, longest),
                sampling=self._sampling_params(prompt, seed, choice),
                min_tokens=sampling.min_tokens,
                scored=0 if prompt.echo and prompt.top_logprobs is not None else None,
                tiles=encoded.tiles,
                **shared,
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
