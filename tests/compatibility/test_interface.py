"""interface.txt lists what programs may rely on. Lines are added to it, and never changed or removed."""

import dataclasses
import inspect
from pathlib import Path

import click

import llmc
from llmc.cli import main
from llmc.runtime.deploy.deployment import OVERRIDE_KEYS
from llmc.runtime.frontend import requests
from llmc.runtime.server.app import Api


def python_names():
    for name in llmc.__all__:
        yield f"llmc.{name}"
        if dataclasses.is_dataclass(kind := getattr(llmc, name)):
            yield from (f"llmc.{name}.{field.name}" for field in dataclasses.fields(kind))
    for name, member in vars(llmc.LLM).items():
        if name == "__init__" or not name.startswith("_"):
            yield f"llmc.LLM.{name}"
            parameters = list(inspect.signature(member).parameters.values())[1:] if callable(member) else []
            for place, parameter in enumerate(parameters):
                positional = f" at {place}" * (parameter.kind == parameter.POSITIONAL_OR_KEYWORD)
                yield f"llmc.LLM.{name}({parameter.name}{positional})"


def command_lines(command, line):
    yield line
    for option in command.params:
        yield from (f"{line} {flag}" for flag in option.opts)
        yield from (f"{line} {option.opts[0]} {choice}" for choice in getattr(option.type, "choices", ()))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from command_lines(command.get_command(context, name), f"{line} {name}")


def http():
    for route in object.__new__(Api).app([]).routes:
        yield f"{min(route.methods)} {route.path}"
    for kind in (
        requests.ChatRequest,
        requests.CompletionRequest,
        requests.TokenizeRequest,
        requests.DetokenizeRequest,
    ):
        yield from (f"{kind.__name__} {field.alias or name}" for name, field in kind.model_fields.items())


def interface():
    return {*python_names(), *command_lines(main, "llmc"), *(f"--overrides {key}" for key in OVERRIDE_KEYS), *http()}


def test_nothing_that_was_released_is_gone_and_nothing_new_is_unlisted():
    listed = set(Path(__file__).with_name("interface.txt").read_text().splitlines())
    assert not listed - interface(), "programs rely on these"
    assert not interface() - listed, "add these to interface.txt"
