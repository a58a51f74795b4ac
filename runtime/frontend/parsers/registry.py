"""Every output parser, by name."""

from llmc.runtime.frontend.parsers.hermes import HermesParser
from llmc.runtime.frontend.parsers.llama3 import Llama3Parser
from llmc.runtime.frontend.parsers.parser import ToolParser

PARSERS: dict[str, type[ToolParser]] = {"hermes": HermesParser, "llama3": Llama3Parser}


def choose_tool_parser(template: str) -> type[ToolParser]:
    """The first that matches a chat template. One that matches none is taught Hermes's format in the prompt."""
    return next((parser for parser in PARSERS.values() if parser.matches(template)), HermesParser)
