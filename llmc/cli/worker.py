"""`llmc worker`."""

import contextlib
from typing import Any

import click

from llmc.cli.options import host_options, library_options


@click.command("worker", short_help="Run this host's shards for a server on another.")
@library_options
@host_options
def command(**model: Any) -> None:
    """Run some of MODEL's shards for the `llmc serve` at --controller. Every host needs the same files and --hosts.

    The link has no authentication and no encryption, and either end can run code on the other. Use it only on a
    network that you trust.

    \b
    Example:
      llmc worker dist/big --model-lib dist/big/lib.so --hosts 2 --controller 10.0.0.1:9400
    """
    if model["hosts"] < 2:
        raise click.UsageError("give --hosts and --controller, as `llmc serve` has them.")

    from llmc.runtime.deploy.deployment import prepare
    from llmc.runtime.deploy.pins import pinned
    from llmc.runtime.executor.other_hosts import work

    deployment = prepare(**model)
    with contextlib.ExitStack() as files, contextlib.suppress(KeyboardInterrupt):  # Ctrl-C or SIGTERM ends a worker
        work(pinned(deployment, files))
