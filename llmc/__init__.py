"""llmc: an ahead-of-time LLM compiler on Apache TVM, with a thin runtime."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llmc.errors import LlmcError
    from llmc.runtime.client.outputs import Delta, Output
    from llmc.runtime.llm import LLM
    from llmc.runtime.messages.request import RequestError

__version__ = "0.1.0"
__all__ = ["LLM", "Delta", "LlmcError", "Output", "RequestError"]

# Imported on first use, so that `llmc --help` and the compiler do not pay for the runtime.
_HOMES = {
    "LLM": "llmc.runtime.llm",
    "Delta": "llmc.runtime.client.outputs",
    "LlmcError": "llmc.errors",
    "Output": "llmc.runtime.client.outputs",
    "RequestError": "llmc.runtime.messages.request",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'llmc' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
