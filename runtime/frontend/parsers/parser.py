"""What a parser is. To add a format, write one file beside this and name it in `registry.PARSERS`."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Protocol

from llmc.runtime.frontend.events import Event


class OutputParser(Protocol):
    """Splits one choice's output into events. However the text is cut, they must add up to the same answer."""

    def feed(self, token: int, text: str) -> list[Event]:
        """Take the output's next part: a control token, with no text; or text, with the token that completed it."""

    def flush(self) -> list[Event]:
        """The output has ended: return whatever is still held back."""


class ToolParser(OutputParser, ABC):
    """A format of tool calls: how to recognise it in a template, force it with a grammar, and parse it."""

    # Markers that `feed` gets as text even if they are control tokens. Stop strings can then match them too.
    text_markers: ClassVar[tuple[str, ...]] = ()

    def __init__(self, names: Collection[str], *, parallel: bool = True) -> None:
        """Only the functions in `names` can be called. Unless `parallel`, calls after the first are dropped."""
        self.names, self.parallel = names, parallel

    @staticmethod
    @abstractmethod
    def matches(template: str) -> bool:
        """Whether a chat template, given as its source, writes calls in this format."""

    @staticmethod
    @abstractmethod
    def grammar(schemas: Mapping[str, dict[str, Any]], added_tokens: Mapping[str, int], parallel: bool) -> str:
        """Lark rules in which `calls` matches one call or, if `parallel`, several. `schemas` are by function name."""
