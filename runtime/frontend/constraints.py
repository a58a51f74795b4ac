"""The grammar that a prompt's output format and tool choice impose on its answer."""

from typing import Any

from llmc.runtime.frontend.conversation import Tool
from llmc.runtime.frontend.parsers.parser import ToolParser
from llmc.runtime.frontend.prompt import Prompt, ToolUse
from llmc.runtime.frontend.tokenizer import FileTokenizer, Tokenizer
from llmc.runtime.grammar.grammar import allow_added_tokens_as_text, check_grammar, json_rule
from llmc.runtime.messages.request import RequestError

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def grammar_for(prompt: Prompt, tool_format: type[ToolParser], tokenizer: Tokenizer) -> str | None:
    """A checked Lark grammar, or None for free text, in which the model writes any calls unaided."""
    tools, schema = prompt.tools, prompt.output_format
    optional = tools.choice == "auto"
    calls = None
    if tools.offered and tools.choice != "none" and not (optional and schema is None):
        parallel = tools.parallel and not isinstance(tools.choice, Tool)
        calls = tool_format.grammar(_argument_schemas(tools), tokenizer.added, parallel)
        schema = schema if optional else None  # a forced call is the whole answer
    if schema is None and calls is None:
        return None
    if not isinstance(tokenizer, FileTokenizer):
        param = "tools" if calls else "response_format"
        raise RequestError(f"{param}: this model has no tokenizer, so it cannot follow a grammar.", param)
    if schema is None:
        grammar = f"start: calls\n{calls}"
    else:
        grammar = f"start: answer\nanswer: {json_rule(schema)}"
        check_grammar(grammar, "response_format")  # by itself first, so that an error names the right field
        if calls:
            grammar = f"start: answer | calls\nanswer: {json_rule(schema)}\n{calls}"
    if calls:
        check_grammar(grammar, "tools")
    return allow_added_tokens_as_text(grammar, tokenizer.added)


def _argument_schemas(tools: ToolUse) -> dict[str, dict[str, Any]]:
    """Of the functions that may be called, by name."""
    functions = [tool.function for tool in tools.offered]
    if isinstance(tools.choice, Tool):
        functions = [function for function in functions if function.name == tools.choice.function.name]
    return {function.name: {"type": "object"} | (function.parameters or NO_PARAMETERS) for function in functions}
