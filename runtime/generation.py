"""Pickles of `llmc.Output` and `llmc.Delta` may name this module, so it forwards them and their parts."""

from llmc.runtime.client.generation import Delta, Logprob, Output, ToolCall

__all__ = ["Delta", "Logprob", "Output", "ToolCall"]
