"""interface.txt lists what programs may rely on. Lines are added to it, and never changed or removed.

Routes, replies and metrics are read from a running server, and the parts of results from a running `llmc.LLM`.
"""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import click
from prometheus_client.parser import text_string_to_metric_families

import llmc
from llmc.cli import main
from llmc.runtime.deploy.deployment import OVERRIDE_KEYS
from llmc.runtime.frontend import requests
from tests.runtime.server.harness import Server

PACKAGE = Path(llmc.__file__).parent
MODEL = Path(__file__).with_name("format_1") / "gptq"
MESSAGES = [{"role": "user", "content": "Hello"}]
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
# A grammar makes even a random model call this tool.
CALL = {"tools": [{"type": "function", "function": {"name": "now", "parameters": NO_ARGUMENTS}}]}
CALL |= {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200, "temperature": 0}
LOGPROBS = {"logprobs": True, "top_logprobs": 1, "max_tokens": 4, "temperature": 0}


def default(name, value):
    """300 and 300.0 are the same default, and so are () and []."""
    return f"{name} = {json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)}"


def python_names():
    for name in llmc.__all__:
        yield f"llmc.{name}"
        if dataclasses.is_dataclass(kind := getattr(llmc, name)):
            for place, field in enumerate(dataclasses.fields(kind)):
                yield from (f"llmc.{name}.{field.name}", f"llmc.{name}({field.name} at {place})")
                if field.default is not dataclasses.MISSING:
                    yield default(f"llmc.{name}.{field.name}", field.default)
    yield from (f"llmc.RequestError.{name}" for name in vars(llmc.RequestError("why")) if not name.startswith("_"))
    for name, member in vars(llmc.LLM).items():
        if name == "__init__" or not name.startswith("_"):
            yield f"llmc.LLM.{name}"
            parameters = list(inspect.signature(member).parameters.values())[1:] if callable(member) else []
            for place, parameter in enumerate(parameters):
                positional = f" at {place}" * (parameter.kind == parameter.POSITIONAL_OR_KEYWORD)
                yield f"llmc.LLM.{name}({parameter.name}{positional})"
                if parameter.default is not parameter.empty:
                    yield default(f"llmc.LLM.{name}({parameter.name})", parameter.default)


def parts_of_results(llm):
    """Logprobs and tool calls have no public class. Those that are tuples can be unpacked, so their order counts."""
    for options, part in ((LOGPROBS, "logprobs"), (CALL, "tool_calls")):
        for result in (*llm.chat(MESSAGES, **options), *llm.stream(MESSAGES, **options)):
            for item in getattr(result, part):
                prefix = f"llmc.{type(result).__name__}.{part}[]"
                if isinstance(item, tuple):
                    yield from (f"{prefix}.{name} at {place}" for place, name in enumerate(item._fields))
                else:
                    yield from (f"{prefix}.{field.name}" for field in dataclasses.fields(item))


def command_lines(command, line):
    yield line
    for option in command.params:
        yield from (f"{line} {flag}" for flag in option.opts)
        yield from (f"{line} {option.opts[0]} {choice}" for choice in getattr(option.type, "choices", ()))
        value = option.default
        if option.multiple and isinstance(value, list) and len(value) == 1:  # a flag that has become repeatable
            (value,) = value
        if isinstance(value, str | int | float) and value is not False:
            yield default(f"{line} {option.opts[0]}", value)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from command_lines(command.get_command(context, name), f"{line} {name}")


def found_in_source(pattern, folder=PACKAGE):
    linked = [path for path in folder.iterdir() if path.is_symlink()]  # which rglob does not enter
    files = [file for root in (folder, *linked) for file in root.rglob("*.py")]
    return {match for file in files for match in re.findall(pattern, file.read_text())}


def environment_variables():
    read = found_in_source(r'(?:environ\.get\(|environ\[|getenv\(|envvar=)"(\w+)"(?!\] =)')
    return {f"${name}" for name in read - {"CUDA_VISIBLE_DEVICES"}}  # that one is the driver's promise


def request_fields():
    for kind in (
        requests.ChatRequest,
        requests.CompletionRequest,
        requests.TokenizeRequest,
        requests.DetokenizeRequest,
    ):
        for name, field in kind.model_fields.items():
            yield f"{kind.__name__} {field.alias or name}"
            if not field.is_required() and (value := field.get_default(call_default_factory=True)) is not None:
                yield default(f"{kind.__name__} {field.alias or name}", value)


def routes(server):
    """Tries every string in the server's source that looks like a path."""
    for path in found_in_source(r'"(/[\w/{}:]+)"', PACKAGE / "runtime/server"):
        for method, body in (("GET", None), ("POST", {})):
            if server.request(re.sub(r"\{.*\}", "tiny", path), body).status not in (404, 405):
                yield f"{method} {path}"


def leaves(value, path=""):
    """The paths to a JSON value's leaves, such as .choices[].index."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, f"{path}.{key}")
    elif isinstance(value, list) and not path.endswith("logprobs.top_logprobs"):  # whose keys are tokens
        for inner in value:
            yield from leaves(inner, f"{path}[]")
    else:
        yield path


def reply_fields(server):
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    generations = [
        ("/v1/chat/completions", {"messages": MESSAGES} | LOGPROBS),
        ("/v1/chat/completions", {"messages": MESSAGES} | CALL),
        ("/v1/completions", {"prompt": "Hello", "logprobs": 1, "max_tokens": 4, "temperature": 0}),
    ]
    others = [("/v1/models", None), ("/tokenize", {"prompt": "Hello"}), ("/detokenize", {"tokens": [40]})]
    for path, body in generations + others:
        yield from (f"{path} reply {leaf}" for leaf in leaves(server.request(path, body).json()))
    for path, body in generations:
        for event in re.findall(r"^data: (\{.*)", server.request(path, body | streamed).text, re.MULTILINE):
            yield from (f"{path} chunk {leaf}" for leaf in leaves(json.loads(event)))
    yield from (f"/v1/completions reply {leaf}" for leaf in leaves(server.request("/v1/completions", {}).json()))


def metrics(server):
    """Those of the process itself are prometheus_client's promise."""
    for family in text_string_to_metric_families(server.request("/metrics").text):
        if family.name.startswith("llmc_") and not family.name.endswith("_created"):
            yield f"metric {family.name} {family.type}"
            for sample in family.samples:
                labels = "".join(f" {key}={value}" for key, value in sample.labels.items())
                yield f"metric {sample.name}{labels}"


def interface(library):
    lines = {*python_names(), *command_lines(main, "llmc"), *(f"--overrides {key}" for key in OVERRIDE_KEYS)}
    lines |= {*environment_variables(), *request_fields()}
    with llmc.LLM(MODEL, model_lib=library) as llm:
        lines |= set(parts_of_results(llm))
    with Server([MODEL, "--model-lib", library], "--served-model-name", "tiny", rigged=False) as server:
        lines |= {*routes(server), *reply_fields(server)}
        return lines | set(metrics(server))  # last, when requests have been answered and refused


def test_nothing_that_was_released_is_gone_and_nothing_new_is_unlisted(build):
    listed = set(Path(__file__).with_name("interface.txt").read_text().splitlines())
    present = interface(build.library(MODEL))
    assert not listed - present, "programs rely on these:\n" + "\n".join(sorted(listed - present))
    assert not present - listed, "add these to interface.txt:\n" + "\n".join(sorted(present - listed))
