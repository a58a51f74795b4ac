"""What a parser is given: all the text, and each control token in its place."""

from hypothesis import given, settings
from hypothesis import strategies as st

from llmc.runtime.frontend.detokenizer import Detokenizer
from llmc.runtime.frontend.events import Finished, TextDelta
from llmc.runtime.frontend.text_stream import TextStream

CONTROL = 0
PIECES = ["|", "a", "b", "ab", "ba", "é"]  # by token; the control token is shown as a bar


class Vocabulary:
    def piece(self, token):
        return PIECES[token].encode()


class ShowsControls:
    def feed(self, token, text):
        assert (token == CONTROL) == (not text)
        return [TextDelta(text or "|")]

    def flush(self):
        return []


def detokenize(tokens, stops, parser):
    detokenizer, events = Detokenizer(Vocabulary(), TextStream(stops), frozenset({CONTROL}), parser), []
    for token in tokens:
        events += detokenizer.feed(token)
        if detokenizer.text.stopped:
            break
    *events, last = [*events, *detokenizer.finish("stop")]
    assert last == Finished("stop")
    return "".join(event.text for event in events), detokenizer.text.stopped


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(0, len(PIECES) - 1), max_size=12), st.lists(st.text("ab", min_size=2, max_size=5), max_size=2)
)
def test_a_parser_sees_control_tokens_in_order_even_behind_held_back_text(tokens, stops):
    written = "".join(PIECES[token] for token in tokens)
    seen, stopped = detokenize(tokens, stops, ShowsControls())
    assert written.startswith(seen) if stopped else seen == written
    assert (seen.replace("|", ""), stopped) == detokenize(tokens, stops, None)
