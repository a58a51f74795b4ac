"""What the operator sees: Prometheus metrics, and a status line under load."""

import asyncio
import logging
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from llmc.runtime.client.client import EngineClient
from llmc.runtime.client.generation import Generation

log = logging.getLogger("llmc")

STATUS_INTERVAL = 5.0  # seconds
WAIT_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
TOKEN_BUCKETS = (0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1)
TOTALS = {
    "prompt_tokens": "Prompt tokens of the sequences that have started",
    "cached_tokens": "Prompt tokens found in the prefix cache",
    "generated_tokens": "Tokens generated",
    "drafted_tokens": "Draft tokens that the model has verified",
    "accepted_tokens": "Draft tokens that were accepted",
    "encoded_tiles": "Tiles of images that went through the vision encoder",
    "preemptions": "Times a sequence was preempted to free its pages",
    "restarts": "Times the engine was restarted",
}
RELEASED_NAMES = {"drafted_tokens": "guessed_tokens"}  # dashboards know the metric by this name


class Metrics(Collector):
    """Costs nothing per token: gauges are read when scraped, and times are recorded when a request ends."""

    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def seconds(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"llmc_{name}_seconds", text, buckets=buckets, registry=registry)

        self._requests = Counter("llmc_requests", "Requests that have ended", ["outcome"], registry=registry)
        self._queue_time = seconds("queue_time", "From a request's arrival to its first step", WAIT_BUCKETS)
        self._first_token = seconds("time_to_first_token", "From arrival to a choice's first token", WAIT_BUCKETS)
        self._per_token = seconds("time_per_output_token", "A choice's mean time between tokens", TOKEN_BUCKETS)
        self._duration = seconds("request_duration", "From a request's arrival to its end", WAIT_BUCKETS)
        self._status_timer: asyncio.TimerHandle | None = None
        client.on_submit.append(self._on_submit)
        client.on_end.append(self._on_end)

    def exposition(self) -> bytes:
        return generate_latest(self.registry)

    def count_refusal(self) -> None:
        self._requests.labels("refused").inc()

    def collect(self) -> Iterator[Metric]:
        stats = self._client.stats()
        for name, text in TOTALS.items():
            yield CounterMetricFamily(f"llmc_{RELEASED_NAMES.get(name, name)}", text, getattr(stats.totals, name))
        for name, text, value in (
            ("engine_up", "1 unless every engine is being restarted", stats.ready > 0),
            ("replicas_up", "Engines that are not being restarted", stats.ready),
            ("sequences_running", "Sequences in the batch", stats.running),
            ("sequences_waiting", "Sequences queued or preempted", stats.waiting),
            ("kv_cache_pages", "Pages in the KV cache", stats.pages),
            ("kv_cache_pages_held", "Pages that running sequences hold", stats.pages_held),
            ("oldest_request_age_seconds", "Age of the oldest request in flight", stats.oldest_request_age),
        ):
            yield GaugeMetricFamily(f"llmc_{name}", text, value)

    def _on_submit(self, generation: Generation) -> None:
        if not self._status_timer:
            self._schedule_status()

    def _on_end(self, generation: Generation) -> None:
        error, arrival = generation.error, generation.arrived_at
        self._requests.labels({499: "cancelled", 408: "timeout"}.get(error.status, "error") if error else "ok").inc()
        self._duration.observe(time.monotonic() - arrival)
        if generation.started_at:
            self._queue_time.observe(generation.started_at - arrival)
        for choice in generation.choices:
            if choice.tokens:
                self._first_token.observe(choice.first_token_at - arrival)
            if choice.tokens > 1 and choice.last_token_at:
                self._per_token.observe((choice.last_token_at - choice.first_token_at) / (choice.tokens - 1))

    def _schedule_status(self) -> None:
        before, then = self._client.stats().totals, time.monotonic()

        def write_status() -> None:
            stats, elapsed = self._client.stats(), time.monotonic() - then
            totals = stats.totals
            prompt = totals.prompt_tokens - before.prompt_tokens
            drafted = totals.drafted_tokens - before.drafted_tokens
            accepted = totals.accepted_tokens - before.accepted_tokens
            log.info(
                "running %d, waiting %d, cache %.0f%%, prefix hits %.0f%%, prompt %.0f tok/s, generated %.0f tok/s, "
                "preemptions %d, oldest request %.1f s%s",
                stats.running,
                stats.waiting,
                100 * stats.pages_held / stats.pages,
                100 * (totals.cached_tokens - before.cached_tokens) / max(prompt, 1),
                prompt / elapsed,
                (totals.generated_tokens - before.generated_tokens) / elapsed,
                totals.preemptions - before.preemptions,
                stats.oldest_request_age,
                f", accepted {accepted} of {drafted} draft tokens" if drafted else "",
            )
            self._status_timer = None
            if stats.requests:
                self._schedule_status()

        self._status_timer = asyncio.get_running_loop().call_later(STATUS_INTERVAL, write_status)
