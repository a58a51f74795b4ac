"""The options that `llmc serve`, `llmc run_batch` and `llmc chat` share. They give the fields of `ChatSettings`."""

import json
from typing import Any

import click

from llmc.cli.options import together


def _json_object(ctx: click.Context, param: click.Parameter, text: str | None) -> dict[str, Any]:
    try:
        return {**json.loads(text or "{}")}
    except (TypeError, ValueError) as error:
        raise click.BadParameter('give a JSON object, such as {"enable_thinking": false}.') from error


TEMPLATE_KWARGS = click.option(
    "--default-chat-template-kwargs",
    metavar="JSON",
    callback=_json_object,
    help="Variables for the chat template, where a request does not set them.",
)
TOOL_CALL_PARSER = click.option(
    "--tool-call-parser", default="auto", metavar="NAME", help="The format of tool calls; auto is the template's."
)
chat_options = together(
    click.option(
        "--reasoning-parser",
        metavar="NAME",
        help="Keep reasoning apart from the answer. auto is the template's format, and none looks for no reasoning.",
    ),
    click.option("--chat-template", metavar="NAME|FILE", help="Use this template in place of the model's own."),
)
