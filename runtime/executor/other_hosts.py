"""Ranks on other hosts, through disco's socket session. Run as a module, this is one such host, for one session."""

import contextlib
import os
import select
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from llmc.errors import LlmcError
from llmc.runtime.deploy.deployment import Deployment
from llmc.runtime.executor.host import Host, WorkerError, keep_for_ever, swallow
from llmc.runtime.system.children import die_with_parent, start_module
from llmc.runtime.system.process_table import describe_code
from llmc.runtime.worker.tvm_runtime import disco, ffi

_LOCAL_SESSION = "runtime.disco.create_socket_session_local_workers"
_FAULT_OF_SETUP = 3  # the exit status after which joining again would not help


def _sockets() -> Iterator[tuple[int, socket.socket]]:
    """This process's sockets, each with a duplicate to set options through: disco does not hand its own out."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                yield int(name), socket.socket(fileno=os.dup(int(name)))


def _connections(address: tuple[str, int], side: Callable[..., Any]) -> list[tuple[int, socket.socket, str]]:
    """The descriptor, a duplicate and the peer of each connection whose `side` is `address`."""
    found = []
    for descriptor, duplicate in list(_sockets()):
        with contextlib.suppress(OSError):
            if (peer := duplicate.getpeername()) and side(duplicate)[:2] == address:
                duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply takes 40 ms
                # Close with a reset: disco cannot bind again while an old connection lingers.
                duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                found.append((descriptor, duplicate, peer[0]))
                continue
        duplicate.close()
    return found


def _await_hangup(connection: socket.socket) -> None:
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    poll.poll()


def await_hosts(deployment: Deployment, host: Host, report: Callable[[int, Any], None]) -> Any:
    """The session over all hosts, once they have joined. The loss of one is reported as a failure."""
    assert deployment.controller
    address = deployment.controller
    try:
        socket.create_server(address, family=socket.getaddrinfo(*address)[0][0]).close()
    except OSError as error:
        raise LlmcError(
            f"cannot listen for workers on {address[0]}:{address[1]}: {os.strerror(error.errno or 0)}."
        ) from error
    print(f"Waiting on {address[0]}:{address[1]} for {deployment.hosts - 1} `llmc worker` to join", file=sys.stderr)
    ffi.register_global_func(_LOCAL_SESSION, lambda _: host.session, override=True)
    session = disco("SocketSession")(deployment.hosts, deployment.local_ranks, 1, *address)

    def watch(first_rank: int, descriptor: int, connection: socket.socket, peer: str) -> None:
        _await_hangup(connection)
        drain, stand_in = socket.socketpair()
        drain.shutdown(socket.SHUT_WR)
        os.dup2(stand_in.fileno(), descriptor)
        cause = f"its host {peer} left. The log of `llmc worker` there says why"
        report(first_rank, WorkerError(f"rank {first_rank} failed: {cause}"))
        swallow(drain.detach())

    connections = sorted(_connections(address, socket.socket.getsockname))
    if len(connections) < deployment.hosts - 1:
        keep_for_ever(session)
        raise WorkerError("a host left before all had joined. The log of `llmc worker` there says why")
    for number, found in enumerate(connections, 1):
        threading.Thread(target=watch, args=(number * deployment.local_ranks, *found), daemon=True).start()
    return session


def work(deployment: Deployment) -> NoReturn:
    """Join the controller's session, and each one after it: a server starts a new one when it recovers."""
    while True:
        with start_module(__name__, (deployment.model_dump_json(), os.getpid())) as child:
            try:
                change = os.waitid(os.P_PID, child.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
            finally:
                child.kill()  # also if it was stopped: nothing on the server's host can end it
        if child.returncode == _FAULT_OF_SETUP:
            raise LlmcError("this host cannot take part, for the reason above.")
        if child.returncode < 0:
            cause = "was stopped" if change and change.si_code == os.CLD_STOPPED else describe_code(child.returncode)
            print(f"Error: this host's first rank {cause}.", file=sys.stderr, flush=True)
        time.sleep(0.5)


def _join(deployment: Deployment) -> None:
    assert deployment.controller
    address = deployment.controller

    def report(_place: int, reply: Any) -> None:
        if isinstance(reply, Exception):
            print(f"Error: {reply}", file=sys.stderr, flush=True)
            os._exit(1 if isinstance(reply, WorkerError) else _FAULT_OF_SETUP)

    host = Host(deployment, report)
    keep_for_ever(host)

    def leave() -> NoReturn:
        print("The controller left", file=sys.stderr, flush=True)
        os._exit(0)

    def watch(connection: socket.socket) -> None:
        _await_hangup(connection)  # disco may never notice: it can be waiting for a rank that is stuck in a collective
        leave()

    def joined(_ranks: int) -> Any:
        for _, connection, _ in _connections(address, socket.socket.getpeername):
            threading.Thread(target=watch, args=(connection,), daemon=True).start()
        print("Joined", file=sys.stderr, flush=True)
        return host.session

    ffi.register_global_func(_LOCAL_SESSION, joined)
    print(f"Waiting for the controller on {address[0]}:{address[1]}", file=sys.stderr, flush=True)
    while True:
        before = set(os.listdir("/proc/self/fd"))
        try:
            disco("RemoteSocketSession")(*address, deployment.local_ranks)
        except Exception as error:
            if "Failed to connect" in str(error):
                for name in set(os.listdir("/proc/self/fd")) - before:  # disco leaks the socket of a failed try
                    with contextlib.suppress(OSError):
                        os.close(int(name))
                time.sleep(0.5)
                continue
            if "num_local_workers" in str(error):
                report(0, LlmcError("the controller puts more ranks on each host. Give both the same --hosts."))
        leave()


if __name__ == "__main__":
    die_with_parent(int(sys.argv[2]))
    _join(Deployment.model_validate_json(sys.argv[1]))
