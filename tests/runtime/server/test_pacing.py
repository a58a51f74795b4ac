"""A busy server's streams gather their tokens between writes."""

import contextlib
import itertools
from unittest import mock

import pytest

from llmc.runtime.server import pacing, responses


@pytest.mark.parametrize(("streams", "rate", "pauses"), [(2, 5000, True), (2, 3000, False), (1, 50000, False)])
def test_only_fast_streams_in_company_pause(streams, rate, pauses):
    with mock.patch.object(pacing, "time") as clock:
        clock.monotonic.side_effect = itertools.count(0, 1 / rate)
        pacer = pacing.Pacer()
        pacer.streams = streams
        assert [pacer.should_pause(1) for _ in range(rate)][-1] == pauses


def test_a_pause_holds_back_neither_the_first_token_nor_the_end(scripted, monkeypatch):
    expected = scripted.streamed(max_tokens=40)
    monkeypatch.setattr(pacing.Pacer, "should_pause", lambda self, tokens: True)
    monkeypatch.setattr(responses, "PAUSE_SECONDS", 3600)
    monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 3600)
    assert scripted.streamed(max_tokens=40) == expected
    with contextlib.closing(scripted.open(stream=True, seed=scripted.rig(delay=1))) as connection:
        assert any(line.startswith(b"data: ") for line in connection.makefile("rb"))
    scripted.wait_until_idle()
