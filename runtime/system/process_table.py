"""What Linux's /proc says about the engine's processes. Elsewhere, nothing is known."""

import signal
from pathlib import Path
from typing import NamedTuple


class ProcessState(NamedTuple):
    pid: int
    stopped: bool
    group: int
    ticks: int  # processor time used so far


def read_state(pid: int) -> ProcessState | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()  # from proc(5)'s field 3 on
    except OSError:
        return None
    return ProcessState(pid, fields[0] in b"Tt", int(fields[2]), int(fields[11]) + int(fields[12]))


def read_group(group: int) -> list[ProcessState]:
    states = (read_state(int(path.name)) for path in Path("/proc").glob("[0-9]*"))
    return [state for state in states if state and state.group == group]


def describe_code(code: int) -> str:
    """Words for a `Popen.returncode`."""
    if code >= 0:
        return f"exited with status {code}"
    hint = " (by an operator, or by the kernel for lack of memory)" if -code == signal.SIGKILL else ""
    return f"was killed by {next((known.name for known in signal.Signals if known == -code), f'signal {-code}')}{hint}"
