"""Passes JSON on as it comes, and finds its end."""

from llmc.runtime.frontend.parsers.reader import SPACE, Reader, Reading, Sink

CLOSER_OF = {"{": "}", "[": "]"}


def read_object(reader: Reader, sink: Sink, markers: tuple[str, ...]) -> Reading[None]:
    """Read the object that comes next. If a marker or the end of the turn comes first, its brackets are closed.

    Models often leave out a last brace. Other faults are passed on: a guess could make a tool do the wrong thing.
    """
    closers: list[str] = []
    ends = ('"', "{", "}", "[", "]", *markers)
    yield from reader.match(SPACE)
    while (found := (yield from reader.until(ends, sink, trim=True))) and found not in markers:
        sink((yield from reader.match(SPACE)) + reader.take(1))
        if found == '"':
            if not (yield from read_string(reader, sink)):
                return
        elif found in CLOSER_OF:
            closers.append(CLOSER_OF[found])
        else:
            closers.pop()
            if not closers:
                return
    if not reader.cut:
        sink("".join(reversed(closers)))


def read_string(reader: Reader, sink: Sink) -> Reading[bool]:
    """Read the rest of a string, after its opening quote. Says whether it was closed."""
    while found := (yield from reader.until(('"', "\\\\", '\\"'), sink)):
        sink(reader.take(len(found)))
        if found == '"':
            return True
    return False
