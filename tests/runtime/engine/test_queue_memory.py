"""What waiting requests cost the engine."""

import tracemalloc
from array import array

from llmc.runtime.engine.scheduler import Scheduler
from llmc.runtime.messages import channel
from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.messages.step import EngineLimits


def test_queued_choices_share_their_prompt_and_their_bias():
    """Copies would take 15 MB and 8 MB for each request."""
    scheduler = Scheduler(
        EngineLimits(pages=4096, max_num_sequence=4, prefill_chunk_size=64, context_window_size=32768)
    )
    prompt, bias = array("i", range(30_000)), tuple((token, 1.0) for token in range(1024))
    sent = [
        channel.encode("add", [EngineRequest(128 * at + n, prompt, 9, min_tokens=1, bias=bias) for n in range(128)])
        for at in range(6)
    ]
    tracemalloc.start()
    try:
        for _, requests in channel.Decoder().feed(b"".join(sent)):
            for request in requests:
                scheduler.add(request)
        scheduler.schedule(64)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert scheduler.stats.running + scheduler.stats.waiting == 768 and held < 5e6
