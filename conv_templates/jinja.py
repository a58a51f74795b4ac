"""Renders a chat template in the dialect that checkpoints are written for, inside Jinja's sandbox."""

import datetime
import functools
import itertools
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from llmc.errors import LlmcError

MAX_SECONDS, MAX_CHARACTERS = 20, 1 << 26  # for one prompt; the seconds are the processor's


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _refuse(message: object) -> NoReturn:
    raise LlmcError(f"the chat template refused the conversation: {message}")


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def check_template(template: str, source: object) -> None:
    """`source` says where it came from."""
    try:
        if not template.strip():
            raise LlmcError("the chat template is empty")
        _compile(template)
    except LlmcError as error:
        raise LlmcError(f"{source}: {str(error).rstrip('.')}. Restore it, or run `llmc gen_config` again.") from error


@functools.lru_cache(maxsize=32)
def _compile(template: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    try:
        return environment.from_string(template)
    except jinja2.TemplateSyntaxError as error:
        raise LlmcError(f"the chat template is not valid Jinja at line {error.lineno}: {error.message}") from error


def _within_limits(pieces: Iterator[str]) -> str:
    """Some templates visit every pair of messages, or repeat a variable in each, and are stopped on the way."""
    written, characters, deadline = [], 0, time.thread_time() + MAX_SECONDS
    while batch := list(itertools.islice(pieces, 16)):
        written += batch
        if (characters := characters + sum(map(len, batch))) > MAX_CHARACTERS or time.thread_time() > deadline:
            raise LlmcError(
                f"the chat template takes over {MAX_SECONDS} s or writes over {MAX_CHARACTERS} characters for this "
                "conversation. Send fewer messages."
            )
    return "".join(written)


def check_syntax(template: str) -> None:
    _compile(template)


def render(
    template: str,
    messages: Sequence[Mapping[str, Any]],
    *,
    add_generation_prompt: bool = True,
    tools: Sequence[Mapping[str, Any]] | None = None,
    **variables: Any,
) -> str:
    """The prompt for `messages`. `variables` carries `bos_token` and the like. Encode it with no tokens added."""
    context = {"documents": None, **variables}
    context.update(messages=messages, tools=tools, add_generation_prompt=add_generation_prompt)
    try:
        return _within_limits(_compile(template).generate(context))
    except LlmcError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way that Python can
        raise LlmcError(f"the chat template failed on this conversation: {error}") from error
