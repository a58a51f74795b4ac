"""Fields of OpenAI's and vLLM's that would change the answer, and that llmc does not implement. They are refused."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from llmc.runtime.messages.request import RequestError


class Unsupported(NamedTuple):
    reason: str
    harmless: tuple[Any, ...] = ()  # values that ask for nothing


EVERYWHERE = {
    "use_beam_search": Unsupported("llmc has no beam search", (False,)),
    "length_penalty": Unsupported("llmc has no beam search", (1,)),
    "allowed_token_ids": Unsupported("use logit_bias, or a choice in structured_outputs", ([],)),
    "logits_processors": Unsupported("llmc runs no code from a request", ([],)),
    "prompt_logprobs": Unsupported("use echo and logprobs in completions"),
    "logprob_token_ids": Unsupported("logprobs are given for the likeliest tokens", ([],)),
    "truncate_prompt_tokens": Unsupported("llmc never shortens a prompt"),
    "prompt_embeds": Unsupported("a prompt is text or token ids"),
    "return_token_ids": Unsupported("use /tokenize, or llmc.LLM", (False,)),
    "return_tokens_as_token_ids": Unsupported("logprobs name tokens by their text", (False,)),
    "repetition_detection": Unsupported("use the penalties, and max_tokens"),
    "structural_tag": Unsupported("use strict tools, or a grammar in structured_outputs"),
    "guided_whitespace_pattern": Unsupported("JSON is always one line, with ordinary spacing"),
    "cache_salt": Unsupported("all clients share the prefix cache, unless the server disables it"),
    "lora_request": Unsupported("name the adapter in model"),
    "kv_transfer_params": Unsupported("llmc computes every prompt itself", ({},)),
    "vllm_xargs": Unsupported("they are for vLLM's plug-ins", ({},)),
}
IN_CONVERSATIONS = EVERYWHERE | {
    "audio": Unsupported("llmc answers only in text"),
    "modalities": Unsupported("llmc answers only in text", (["text"], [])),
    "web_search_options": Unsupported("llmc does not search the web"),
    "moderation": Unsupported("llmc does not moderate"),
    "function_call": Unsupported("this older form is not supported, but tool_choice is", ("none", "auto")),
    "documents": Unsupported("put them in chat_template_kwargs, or in a message", ([],)),
    "chat_template": Unsupported("only the server's --chat-template can choose one"),
    "mm_processor_kwargs": Unsupported("images are prepared as the model's config says", ({},)),
    "media_io_kwargs": Unsupported("images are prepared as the model's config says", ({},)),
    "echo": Unsupported("it is for completions", (False,)),
    "best_of": Unsupported("use n", (1,)),
    "add_special_tokens": Unsupported("the chat template writes them", (False,)),
    "include_reasoning": Unsupported("reasoning is always returned, unless it is turned off", (True,)),
}


def refuse_unsupported(body: Mapping[str, Any], fields: Mapping[str, Unsupported]) -> None:
    for name in sorted(body.keys() & fields.keys()):
        if body[name] is not None and body[name] not in fields[name].harmless:
            raise RequestError(f"{name}: {fields[name].reason}. Leave the field out.", name)
