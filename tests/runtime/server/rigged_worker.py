"""A real rank, which raises or exits in its next step if the file $LLMC_TEST_RIG/rankN says so."""

import os
import runpy
from pathlib import Path

from llmc.runtime.worker.worker import Worker


def install() -> None:
    start = Worker.start

    def rigged_start(worker: Worker, *arguments: object) -> object:
        path = Path(os.environ["LLMC_TEST_RIG"], f"rank{worker.rank}")
        if not path.exists():
            return start(worker, *arguments)
        fault = path.read_text()
        path.unlink()
        if fault == "exit":
            os._exit(7)
        raise ArithmeticError("a rigged fault")

    Worker.start = rigged_start


if __name__ == "__main__":
    install()
    runpy.run_module("llmc.runtime.executor.host", run_name="__main__")
