"""`llmc bench --url`"""

import json
from collections.abc import Mapping
from typing import Any

import click

from llmc.offline.workloads import Workload


def run(
    url: str,
    model: str | None,
    api_key: str | None,
    loads: Mapping[str, Workload],
    rounds: int,
    vocabulary: int,
    as_json: bool,
) -> None:
    from llmc.offline import bench_http

    server, results = bench_http.find_server(url, model, api_key), {}
    if not as_json:
        click.echo(f"{server.model!r} at {server.url}. Latencies are milliseconds: p50, p90 and p99.")
        click.echo(f"{'workload':10}{'tok/s':>9}{'first token':>27}{'per token':>27}{'pause between chunks':>27}")
    for name, workload in loads.items():
        results[name] = bench_http.measure(server, workload, rounds, vocabulary)
        if not as_json:
            click.echo(_row(name, results[name]))
    if as_json:
        click.echo(json.dumps({"url": server.url, "model": server.model, "results": results}))


def _row(name: str, result: Mapping[str, Any]) -> str:
    latencies = (ms for key in ("first_token_ms", "per_token_ms", "pause_ms") for ms in result[key].values())
    return f"{name:10}{result['tokens_per_second']:9,.0f}" + "".join(f"{ms:9.1f}" for ms in latencies)
