"""What a token costs the API process, streamed and not, when a fast engine serves many clients.

    python -m benchmarks.streaming [--clients 256]

The engine is the tests' scripted one, so no model is needed. Figures are the event loop's processor time for each
token, as medians of rounds taken in turn. "Unpaced" writes every token as it comes, as a lightly loaded server does.
"""

import argparse
import json
import math
import selectors
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest import mock

from llmc.runtime.server import pacing
from tests.runtime import scripted
from tests.runtime.server.scripted_server import ScriptedServer

STEP_SECONDS, NEW_TOKENS, ROUNDS = 0.004, 120, 3


def serve_round(server: ScriptedServer, clients: int, stream: bool) -> tuple[float, float]:
    """Returns microseconds for each token, and tokens a second."""
    seed = server.rig(delay=STEP_SECONDS)
    body = {"prompt": [5], "max_tokens": NEW_TOKENS, "ignore_eos": True, "stream": stream, "seed": seed}
    used, began = server.processor_seconds(), time.perf_counter()
    with selectors.DefaultSelector() as selector:
        for _ in range(clients):
            connection = server.send("/v1/completions", body)
            selector.register(connection, selectors.EVENT_READ, (connection, bytearray()))
        while selector.get_map():
            for key, _ in selector.select():
                connection, reply = key.data
                reply += connection.recv(1 << 20)
                if reply.endswith(b"\r\n0\r\n\r\n" if stream else b"}}}"):
                    selector.unregister(connection)
                    connection.close()
    tokens = clients * NEW_TOKENS
    return 1e6 * (server.processor_seconds() - used) / tokens, tokens / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=256)
    clients = parser.parse_args().clients
    busy = pacing.BUSY_TOKENS_PER_SECOND
    cases = {"whole": (False, busy), "streamed": (True, busy), "unpaced": (True, math.inf)}
    rounds: dict[str, list[tuple[float, float]]] = {name: [] for name in cases}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(scripted, "LIMITS", scripted.LIMITS._replace(pages=clients * NEW_TOKENS)),
        ScriptedServer(scripted.text_model(Path(folder)), max_num_sequence=clients) as server,
    ):
        for _ in range(ROUNDS):
            for name, (stream, threshold) in cases.items():
                with mock.patch.object(pacing, "BUSY_TOKENS_PER_SECOND", threshold):
                    rounds[name].append(serve_round(server, clients, stream))
    for name, results in rounds.items():
        cost, rate = map(median, zip(*results, strict=True))
        print(json.dumps({"case": name, "microseconds_a_token": round(cost, 1), "tokens_a_second": round(rate)}))


if __name__ == "__main__":
    main()
