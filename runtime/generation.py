"""Pickles of `llmc.Output` and `llmc.Delta` may name this module, so it forwards them and their parts."""

from llmc.runtime.client.outputs import Delta, Output, ToolCall
from llmc.runtime.frontend.events import Logprob

__all__ = ["Delta", "Logprob", "Output", "ToolCall"]
