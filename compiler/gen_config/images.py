"""Fits the tokenizer and the chat template of a vision model to what the runtime gives them.

A message's content is a string or, if it has images, a list of parts. The template must take both, and write the
image token once for each image.
"""

import json
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer

from llmc.compiler.checkpoint.tokenizer import mark_special
from llmc.conv_templates import render
from llmc.conv_templates.named import Template
from llmc.errors import LlmcError
from llmc.vision import Tiling

_QUESTION = "What is in this picture?"
_PARTS = [{"type": "image"}, {"type": "text", "text": _QUESTION}]

# One of these goes before a template that takes only one of the two forms.
_AS_PARTS = """\
{%- set given = namespace(turns=[]) %}
{%- for message in messages %}
    {%- set parts = [{'type': 'text', 'text': message.content}] if message.content is string else message.content %}
    {%- set given.turns = given.turns + [dict(message, content=parts)] %}
{%- endfor %}
{%- set messages = given.turns %}
"""
_AS_TEXT = """\
{%- set given = namespace(turns=[]) %}
{%- for message in messages %}
    {%- set text = message.content if message.content is string
        else message.content | map(attribute='text', default=IMAGE) | join %}
    {%- set given.turns = given.turns + [dict(message, content=text)] %}
{%- endfor %}
{%- set messages = given.turns %}
"""


def mark_image_tokens(tokenizer: Tokenizer, tiling: Tiling, name: str) -> None:
    """As control tokens, they stay text when somebody types them."""
    if tokenizer.token_to_id(tiling.token) is None:
        raise LlmcError(
            f"the tokenizer of {name} has no {tiling.token}, which stands for images. "
            "Use the tokenizer that came with these weights."
        )
    mark_special(tokenizer, [tiling.token, tiling.opening, tiling.closing])


def with_images(template: Template, tiling: Tiling, tokens: Mapping[str, Any]) -> Template:
    def prompt(text: str, content: object) -> str:
        try:
            return render(text, [{"role": "user", "content": content}], **tokens)
        except LlmcError:
            return ""

    for preamble in ("", _AS_PARTS, _AS_TEXT.replace("IMAGE", json.dumps(tiling.token + "\n"))):
        plain, shown = (prompt(preamble + template.text, content) for content in (_QUESTION, _PARTS))
        if _QUESTION in plain and _QUESTION in shown and shown.count(tiling.token) == 1:
            return template._replace(text=preamble + template.text)
    if not prompt(template.text, _QUESTION):
        return template  # it fails on text too, and proving it says how
    raise LlmcError(
        f"the chat template does not write {tiling.token} once for an image. Choose another with --conv-template."
    )
