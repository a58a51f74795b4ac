"""The options that `llmc serve` and `llmc chat` share. They give the fields of `ChatSettings`."""

import click

from llmc.cli.options import together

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
