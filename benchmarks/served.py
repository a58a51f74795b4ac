"""`llmc serve` on a free loopback port, for the scripts here."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Served(NamedTuple):
    url: str
    pid: int
    log: str  # up to the opening of the port, so with the memory plan

    def post(self, path: str, **body: Any) -> Any:
        request = urllib.request.Request(self.url + path, json.dumps(body).encode())
        with OPENER.open(request, timeout=600) as response:
            return json.load(response)


@contextlib.contextmanager
def served(*arguments: str | Path) -> Iterator[Served]:
    command = [sys.executable, "-m", "llmc", "serve", *arguments, "--port", "0"]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            log = Path(file.name)
            while not (match := re.search(r"Serving .* at (http://\S+)\n", log.read_text())):
                if process.poll() is not None:
                    raise SystemExit(f"the server did not start:\n{log.read_text()}")
                time.sleep(0.01)
            yield Served(match[1], process.pid, log.read_text())
        finally:
            process.terminate()


def family(pid: int) -> list[int]:
    lists = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return [pid, *(member for text in lists for child in text.split() for member in family(int(child)))]


def memory_bytes(pid: int, field: str) -> int:
    tables = (Path(f"/proc/{member}/smaps_rollup").read_text() for member in family(pid))
    return sum(int(re.findall(rf"^{field}:\s+(\d+)", table, re.MULTILINE)[0]) for table in tables) * 1024
