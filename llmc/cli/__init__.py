"""The `llmc` command. Each subcommand is a module here with a `command`, which imports its work only when run."""

import difflib
import importlib
import os
import signal
from pathlib import Path
from typing import Any

import click

from llmc import __version__
from llmc.errors import ERROR_FILE_VARIABLE, LlmcError

COMMANDS = (
    "serve",
    "chat",
    "run_batch",
    "convert_weight",
    "gen_config",
    "compile",
    "plan",
    "bench",
    "eval",
    "train_medusa",
    "worker",
    "models",
    "doctor",
    "cache",
)
HIDDEN = ("convert_adapter",)


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = cmd_name.replace("-", "_")
        if name in ("package", "calibrate", "router"):
            raise LlmcError(f"llmc has nothing like MLC-LLM's `{name}`. Its commands are {', '.join(COMMANDS)}.")
        return importlib.import_module(f"llmc.cli.{name}").command if name in (*COMMANDS, *HIDDEN) else None

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        near = difflib.get_close_matches(args[0], COMMANDS, 1)
        if near and not self.get_command(ctx, args[0]):
            ctx.fail(f"No such command {args[0]!r}. Did you mean {near[0]}?")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        # As with Ctrl-C, unwind so that partial files and child processes are cleaned up.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            return super().invoke(ctx)
        except LlmcError as error:
            if report := os.environ.get(ERROR_FILE_VARIABLE):
                Path(report).write_text(str(error), encoding="utf-8", errors="replace")
                ctx.exit(1)
            raise click.ClickException(str(error)) from error
        except KeyboardInterrupt:
            if ERROR_FILE_VARIABLE in os.environ:  # the llmc that started this one says so
                ctx.exit(1)
            raise


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="llmc")
def main() -> None:
    """Compile a language model ahead of time, and serve it behind the OpenAI API."""
