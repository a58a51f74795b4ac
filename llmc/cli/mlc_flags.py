"""What it takes for MLC-LLM's command lines to work: flags cut short, and flags that mean nothing here."""

import os
import platform
from typing import Any

import click

from llmc.cli.options import Decorator, together
from llmc.errors import LlmcError


class Abbreviable(click.Command):
    """Takes any start of a long option that fits only one, as argparse does."""

    def abbreviable_options(self) -> list[click.Parameter]:
        return list(self.params)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, self.spelt_out(ctx, args))

    def spelt_out(self, ctx: click.Context, args: list[str]) -> list[str]:
        names = ["--help", *(name for one in self.abbreviable_options() for name in (*one.opts, *one.secondary_opts))]
        exact = {name for param in self.params for name in param.opts}
        paths = {name for param in self.params if isinstance(param.type, click.Path) for name in param.opts}
        end = args.index("--") if "--" in args else len(args)
        whole = []
        for argument in args[:end]:
            typed, equals, value = argument.partition("=")
            fitting = [name for name in names if typed.startswith("--") and name.startswith(typed)]
            name = fitting[0] if len(fitting) == 1 and typed not in exact else typed
            if name in paths:  # a shell leaves the ~ of --output=~/dist alone
                value = os.path.expanduser(value)
            whole.append(name + equals + value)
        return whole + args[end:]


def meaningless(flag: str, reason: str, **settings: Any) -> Decorator:
    """A hidden option that changes nothing, and says so unless it is `auto`."""

    def notice(ctx: click.Context, param: click.Parameter, value: object) -> None:
        if value not in (None, False, "auto"):
            click.echo(f"Ignoring {flag}: {reason}.", err=True)

    return click.option(flag, hidden=True, expose_value=False, callback=notice, **settings)


def unsupported(flag: str, remedy: str, *harmless: str) -> Decorator:
    """A hidden option for something that llmc does not do. The `harmless` values ask for none of it."""

    def refuse(ctx: click.Context, param: click.Parameter, value: str | None) -> None:
        if value is not None and value.lower() not in harmless:
            raise LlmcError(f"llmc cannot honour {flag} {value}. {remedy}")

    return click.option(flag, hidden=True, expose_value=False, callback=refuse)


def _check_host(ctx: click.Context, param: click.Parameter, triple: str) -> None:
    if triple != "auto" and not (triple.startswith(platform.machine()) and "linux" in triple):
        raise LlmcError(f"llmc cannot honour --host {triple}: it builds for {platform.machine()} Linux. Leave it out.")


COMPILE = together(
    click.option("--host", default="auto", hidden=True, expose_value=False, callback=_check_host),
    meaningless("--model-type", "the config says what the model is"),
    meaningless("--opt", "llmc always builds its fastest kernels"),
    meaningless("--system-lib-prefix", "it is for static libraries"),
    meaningless("--enable-subgroups", "it is for WebGPU", is_flag=True),
)
SERVE = together(
    meaningless("--prefill-mode", "prefill is always mixed into decode steps"),
    meaningless("--enable-debug", "use --log-level debug, and /metrics", is_flag=True),
    meaningless("--enable-tracing", "use --log-level debug, and /metrics", is_flag=True),
    meaningless("--allow-credentials", "llmc uses no cookies", is_flag=True),
    meaningless("--allow-methods", "--allow-origins alone decides who is let in"),
    meaningless("--allow-headers", "--allow-origins alone decides who is let in"),
    unsupported("--embedding-model", "Give that model a server of its own."),
    unsupported("--embedding-model-lib", "Give that model a server of its own."),
)
MODEL_TYPE = click.option(
    "--model-type",
    metavar="TYPE",
    callback=lambda ctx, param, value: None if value == "auto" else value,
    help="Read the checkpoint as this family.  [default: the config's model_type]",
)
