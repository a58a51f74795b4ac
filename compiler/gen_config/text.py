"""The text side of a model: its tokenizer, chat template and stops, proved on a sample conversation."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from llmc.compiler.checkpoint.checkpoint import Checkpoint
from llmc.compiler.checkpoint.tokenizer import named_tokens
from llmc.compiler.gen_config.images import mark_image_tokens, with_images
from llmc.config import TEMPLATE_FILE, TOKENIZER_FILE
from llmc.conv_templates import render
from llmc.conv_templates.mlc import Conversation
from llmc.conv_templates.named import ALIASES, Template, choose_template, stated_template, with_tool_use
from llmc.errors import LlmcError, explained
from llmc.files import parse, read_text, replacing

log = logging.getLogger(__name__)

_TOOL_USE_FILE = "additional_chat_templates/tool_use.jinja"  # where transformers saves the template of that name
_QUESTION, _ANSWER = "What is the capital of France?", "It is Paris."
_SAMPLE = [
    {"role": "user", "content": "Hello, café 你好"},
    {"role": "assistant", "content": _ANSWER},
    {"role": "user", "content": _QUESTION},
]


class TextFiles(NamedTuple):
    tokenizer: Tokenizer | None
    template: Template | None
    fields: dict[str, Any]  # of ModelConfig

    def save(self, output: Path) -> None:
        files = {
            TOKENIZER_FILE: self.tokenizer and self.tokenizer.to_str(),
            TEMPLATE_FILE: self.template and self.template.text,
        }
        for name, text in files.items():
            if isinstance(text, str):
                with replacing(output / name) as partial:
                    partial.write_text(text, encoding="utf-8")
            else:
                (output / name).unlink(missing_ok=True)  # an earlier model's


def read_text_files(checkpoint: Checkpoint, conv_template: str | None, generation: Mapping[str, Any]) -> TextFiles:
    source, described = checkpoint.tokenizer_source, checkpoint.described
    vocab_size = described.architecture.vocab_size
    template = choose_template(conv_template) if conv_template else None
    configs = (generation, checkpoint.config.values, described.text.values)
    stops = [token for config in configs for token in _ids(config, "eos_token_id")]
    tokenizer, settings = checkpoint.tokenizer()
    if tokenizer is None:
        log.warning(f"Note: {source.name} has no tokenizer, so prompts will have to be lists of token ids.")
        return TextFiles(None, None, {"stop_token_ids": _usable(stops, vocab_size)})
    _prove_tokenizer(tokenizer, source.name, vocab_size)

    # MLC-LLM writes Llama 2's <s> and </s>, 1 and 2, for any model. Byte-level tokenizers have `"` and `#` there.
    misplaced = {1, 2} - set(tokenizer.get_added_tokens_decoder()) if checkpoint.is_mlc else set()

    def spell(token: int) -> str | None:
        return None if token in misplaced else tokenizer.id_to_token(token)

    tokens, opening = named_tokens(settings), _opening(tokenizer)
    if template and opening and ALIASES.get(conv_template or "", conv_template) == "LM":
        template = template._replace(text=f"{{{{- {json.dumps(opening, ensure_ascii=False)} }}}}\n{template.text}")
    # In transformers, a checkpoint's own template gets no token that its settings make null, or that its class lacks.
    generic = settings.get("tokenizer_class") in ("PreTrainedTokenizerFast", "TokenizersBackend")
    for key in ("bos_token", "eos_token"):
        if (generic or key in settings) and not (template or checkpoint.is_mlc):
            continue
        numbers = _usable([token for config in configs for token in _ids(config, f"{key}_id")[:1]], vocab_size)
        if key not in tokens and numbers and (text := spell(numbers[0])):
            tokens[key] = text
    if not template and checkpoint.is_mlc:
        stated = checkpoint.config.values.get("conv_template")
        if isinstance(stated, dict):
            conversation = parse(Conversation, stated, f"conv_template in {source.config_file}")
            template, stops = conversation.template(spell), stops + conversation.stop_token_ids
        elif isinstance(stated, str):  # the oldest folders only name it
            template = choose_template(stated)
    if (vision_source := described.vision_source) and vision_source.family.template and not template:
        template = vision_source.family.template(checkpoint.config, opening)
    template = template or own_template(checkpoint, settings, tokenizer) or _family_template(checkpoint, tokenizer)
    if vision_source:
        mark_image_tokens(tokenizer, vision_source.vision.tiling, source.name)
        template = template and with_images(template, vision_source.vision.tiling, tokens)

    ends = [tokens["eos_token"]] if "eos_token" in tokens else []
    strings = []
    if template:
        prompt = _prove_template(template, tokenizer, tokens, vocab_size)
        # gpt-oss writes a turn as messages in several channels, so the end of one is not the end of the turn.
        ends += [*template.stops, *(["<|return|>"] if "<|channel|>" in prompt else _end_of_turn(prompt, tokenizer))]
        strings = [stop for stop in template.stops if tokenizer.token_to_id(stop) is None]
        if template.stops and strings[:1] == [template.stops[0]] and not checkpoint.is_mlc:
            log.warning(f"Note: the tokenizer has no {strings[0]} token. Was the model made for {template.name}?")
    else:
        log.warning(f"Note: {source.name} has no chat template. To chat with it, choose one with --conv-template.")
    fields = {
        "tokenizer_size": min(vocab_size, max(tokenizer.get_vocab().values()) + 1),
        "template_tokens": tokens,
        "conv_template": template and template.name,
        "stop_token_ids": _usable([*set(stops) - misplaced, *map(tokenizer.token_to_id, ends)], vocab_size),
        "stop_strings": strings,
    }
    return TextFiles(tokenizer, template, fields)


def _ids(config: Mapping[str, Any], key: str) -> list[int]:
    stated = config.get(key)
    ids = stated if isinstance(stated, list) else [] if stated is None else [stated]
    if not all(isinstance(token, int) or (isinstance(token, float) and token.is_integer()) for token in ids):
        raise LlmcError(f"{key} is {stated!r}, not a number or a list of numbers. Correct the checkpoint's config.")
    return list(map(int, ids))


def _usable(ids: list[Any], vocab_size: int) -> list[int]:
    return sorted({token for token in ids if token is not None and 0 <= token < vocab_size})


def _opening(tokenizer: Tokenizer) -> str:
    """What the tokenizer puts before every text, such as Llama's <s>. Models do badly without it."""
    encoded = tokenizer.encode(_QUESTION)
    return "".join(encoded.tokens[: encoded.special_tokens_mask.index(0)])


def own_template(checkpoint: Checkpoint, settings: Mapping[str, Any], tokenizer: Tokenizer) -> Template | None:
    source = checkpoint.tokenizer_source
    source.fetch(TEMPLATE_FILE, "chat_template.json", _TOOL_USE_FILE)
    path = source.find(TEMPLATE_FILE)
    text = read_text(path) if path else stated_template(settings) or stated_template(source.json("chat_template.json"))
    if not text or not text.strip():
        return None
    if path and (for_tools := source.find(_TOOL_USE_FILE)):
        text = with_tool_use(text, read_text(for_tools))
    if checkpoint.described.model_type == "chatglm" and tokenizer.token_to_id("<sop>") is not None:
        return Template(None, text.replace("[gMASK]sop", "[gMASK]<sop>"), ("<|user|>", "<|observation|>"))
    return Template(None, text)


def _family_template(checkpoint: Checkpoint, tokenizer: Tokenizer) -> Template | None:
    """For the families whose makers keep the chat format in code."""
    model_type, origin = checkpoint.described.model_type, str(checkpoint.config.values.get("_name_or_path")).lower()
    if model_type == "internlm2" and tokenizer.token_to_id("<|im_end|>") is not None:
        name = "internlm2"
    elif model_type == "chatglm" and tokenizer.token_to_id("<sop>") is not None:
        glm4 = tokenizer.token_to_id("<|endoftext|>") is not None
        name = "glm-4" if glm4 else "chatglm2" if "chatglm2" in origin else "chatglm3"
    else:
        return None
    log.warning(f"Note: {checkpoint.source.name} has no chat template of its own, so it gets {name}.")
    return choose_template(name)


def _prove_tokenizer(tokenizer: Tokenizer, name: str, vocab_size: int) -> None:
    remedy = "Use the tokenizer that came with these weights."
    if (size := tokenizer.get_vocab_size(with_added_tokens=False)) > vocab_size:
        raise LlmcError(
            f"the tokenizer of {name} has {size} tokens, and the model's vocab_size is {vocab_size}. {remedy}"
        )
    with explained(lambda error: f"the tokenizer of {name} fails on plain text: {error}. {remedy}"):
        for message in _SAMPLE:
            ids = tokenizer.encode(message["content"], add_special_tokens=False).ids
        again = tokenizer.decode(ids)
    if not ids:
        raise LlmcError(f"the tokenizer of {name} turns {_QUESTION!r} into no tokens at all. {remedy}")
    if again.strip() != _QUESTION:
        log.warning(f"Note: the tokenizer loses text. {_QUESTION!r} comes back as {again!r}.")


def _prove_template(template: Template, tokenizer: Tokenizer, tokens: Mapping[str, Any], vocab_size: int) -> str:
    """The sample conversation's prompt."""
    remedy = "Correct it, or choose another with --conv-template."
    try:
        prompt = render(template.text, _SAMPLE, **tokens)
    except LlmcError as error:
        raise LlmcError(f"{error}\n{remedy}") from error
    if _QUESTION.lower() not in prompt.lower():
        if _QUESTION.lower() not in render(template.text, _SAMPLE[-1:], **tokens).lower():
            raise LlmcError(f"the chat template leaves the user's message out of the prompt. {remedy}")
        log.warning("Note: the chat template writes only a conversation's start, so later messages will be left out.")
    if (largest := max(tokenizer.encode(prompt, add_special_tokens=False).ids)) >= vocab_size:
        raise LlmcError(
            f"the chat template uses {tokenizer.id_to_token(largest)}, token {largest}, and the model's vocab_size is "
            f"{vocab_size}. {remedy}"
        )
    return prompt


def _end_of_turn(prompt: str, tokenizer: Tokenizer) -> list[str]:
    """The special token that follows the assistant's answer. Many configs leave it out of eos_token_id."""
    after = prompt.partition(_ANSWER)[2].lstrip()
    special = (added.content for added in tokenizer.get_added_tokens_decoder().values() if added.special)
    return sorted((text for text in special if after.startswith(text)), key=len)[-1:]
