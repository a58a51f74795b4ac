"""Pickles of `llmc.Delta` may give this module and name for the items of its `tool_calls`."""

from llmc.runtime.frontend.events import ToolCallDelta as CallDelta

__all__ = ["CallDelta"]
