"""The real engine process, with a model that tests can make follow a script, slow down, raise or be signalled.

A request's seed names a file of instructions in the folder $LLMC_TEST_RIG:

    script  token ids to generate in place of the model's own
    delay   seconds that each of its steps takes
    alone   the same, for the steps that it has to itself
    hold    its step lasts until the file is removed
    at      "prefill" or "decode": the step in which `rank` meets `fault`; `once` or every time
    fault   a signal's number, "raise", "exit" or "cut"

An engine that starts while there are instructions with `pages` has a cache of only so many.
"""

import contextlib
import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from llmc.runtime.engine import main
from llmc.runtime.executor import host
from llmc.runtime.messages.step import Span
from llmc.runtime.system.children import start_module
from tests.runtime.server import rigged_worker


class RiggedModel:
    def __init__(self, loaded: main.Loaded) -> None:
        self._model, self._pids = loaded.model, [os.getpid(), *loaded.worker_pids]
        self._folder = Path(os.environ["LLMC_TEST_RIG"])
        self._model.overlap_scheduling |= bool(os.environ.get("LLMC_TEST_OVERLAP"))
        self._first_samples: dict[int, int] = {}  # seed: position
        for path in self._folder.glob("*.json"):
            with contextlib.suppress(FileNotFoundError, KeyError, ValueError):
                self.limits = self._model.limits._replace(pages=json.loads(path.read_text())["pages"])

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)

    def submit(self, spans: Sequence[Span]) -> None:
        delay = 0.0
        for span in spans:
            path = self._folder / f"{span.sampling.seed}.json"
            with contextlib.suppress(FileNotFoundError):
                rig = json.loads(path.read_text())
                delay = max(delay, rig.get("delay", 0), rig.get("alone", 0) * (len(spans) == 1))
                if rig.get("hold"):
                    path.with_suffix(".holder").write_text(str(os.getpid()))
                while rig.get("hold") and path.exists():
                    time.sleep(0.01)
                self._obey(rig, span, path)
        time.sleep(delay)
        self._model.submit(spans)

    def _obey(self, rig: dict, span: Span, path: Path) -> None:
        end = span.start + len(span.tokens)
        generated = end - self._first_samples.setdefault(span.sampling.seed, end) if span.sample else -1
        if 0 <= generated < len(rig.get("script", ())):
            token = rig["script"][generated]
            span.bias = tuple(({token: 1e4} | dict(span.bias)).items())
        if rig.get("at") == ("prefill" if span.start and not span.sample else "decode" if generated >= 5 else ""):
            if rig.get("once"):
                path.unlink()
            if isinstance(rig["fault"], str):
                (self._folder / f"rank{rig['rank']}").write_text(rig["fault"])
            else:
                os.kill(self._pids[rig["rank"]], rig["fault"])


def rigged_loader() -> Callable[[str], main.Loaded]:
    load = main.real_loader()
    rigged_worker.install()
    host.start_module = lambda _, *arguments, **options: start_module(rigged_worker.__name__, *arguments, **options)

    def load_rigged(description: str) -> main.Loaded:
        loaded = load(description)
        return loaded._replace(model=RiggedModel(loaded))

    return load_rigged


if __name__ == "__main__":
    main.main(rigged_loader)
