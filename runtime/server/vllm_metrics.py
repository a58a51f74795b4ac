"""The metrics that Kubernetes gateways and vLLM's dashboards read, under vLLM's names. Replicas count as one engine."""

import time
from collections import Counter
from collections.abc import Iterator

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from llmc.runtime.client.client import EngineClient
from llmc.runtime.client.generation import Generation
from llmc.runtime.messages.step import PAGE_TOKENS
from llmc.runtime.server.metrics import TOKEN_BUCKETS, TOTALS, WAIT_BUCKETS

LENGTH_BUCKETS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
COUNTERS = {  # each with the field of Totals that it shows
    "prompt_tokens": "prompt_tokens",
    "generation_tokens": "generated_tokens",
    "prefix_cache_queries": "prompt_tokens",
    "prefix_cache_hits": "cached_tokens",
    "num_preemptions": "preemptions",
    "spec_decode_num_draft_tokens": "drafted_tokens",
    "spec_decode_num_accepted_tokens": "accepted_tokens",
}
HISTOGRAMS = {
    "e2e_request_latency_seconds": ("From a request's arrival to its end", WAIT_BUCKETS),
    "request_queue_time_seconds": ("From arrival to the first step", WAIT_BUCKETS),
    "request_inference_time_seconds": ("From the first step to the end", WAIT_BUCKETS),
    "request_prefill_time_seconds": ("From the first step to the first token", WAIT_BUCKETS),
    "request_decode_time_seconds": ("From the first token to the last", WAIT_BUCKETS),
    "time_to_first_token_seconds": ("From arrival to the first token", WAIT_BUCKETS),
    "request_time_per_output_token_seconds": ("A choice's mean time between tokens", TOKEN_BUCKETS),
    "inter_token_latency_seconds": ("A choice's mean time between tokens", TOKEN_BUCKETS),
    "request_prompt_tokens": ("Tokens in a prompt", LENGTH_BUCKETS),
    "request_generation_tokens": ("Tokens in a choice", LENGTH_BUCKETS),
    "request_max_num_generation_tokens": ("Tokens in a request's longest choice", LENGTH_BUCKETS),
}


class VllmMetrics(Collector):
    def __init__(self, client: EngineClient, model_name: str, registry: prometheus_client.CollectorRegistry) -> None:
        self._client, self._labels = client, {"model_name": model_name, "engine": "0"}
        self._histograms = {
            name: prometheus_client.Histogram(
                f"vllm:{name}", text, self._labels, buckets=buckets, registry=registry
            ).labels(**self._labels)
            for name, (text, buckets) in HISTOGRAMS.items()
        }
        self._finished = Counter({"stop": 0, "length": 0, "abort": 0, "error": 0})
        self._with_adapters: set[Generation] = set()
        registry.register(self)
        client.on_submit.append(self._on_submit)
        client.on_end.append(self._on_end)

    def collect(self) -> Iterator[Metric]:
        stats = self._client.stats()
        for name, field in COUNTERS.items():
            yield _family(CounterMetricFamily, name, TOTALS[field], self._labels, getattr(stats.totals, field))
        finished = CounterMetricFamily("vllm:request_success", "Choices that have ended")
        for reason, count in self._finished.items():
            finished.add_sample("vllm:request_success_total", self._labels | {"finished_reason": reason}, count)
        yield finished
        for name, text, value in (
            ("num_requests_running", "Sequences in the batch", stats.running),
            ("num_requests_waiting", "Sequences queued or preempted", stats.waiting),
            ("kv_cache_usage_perc", "The share of the cache that is held, from 0 to 1", stats.pages_held / stats.pages),
        ):
            yield _family(GaugeMetricFamily, name, text, self._labels, value)
        cache = {"block_size": str(PAGE_TOKENS), "num_gpu_blocks": str(stats.pages), "engine": "0"}
        yield _family(GaugeMetricFamily, "cache_config_info", "The cache's pages", cache, 1)
        if slots := self._client.adapters.slots:
            running, waiting = (
                ",".join(
                    sorted({str(one.prepared.adapter) for one in self._with_adapters if bool(one.started_at) == on})
                )
                for on in (True, False)
            )
            adapters = {"max_lora": str(slots), "running_lora_adapters": running, "waiting_lora_adapters": waiting}
            yield _family(
                GaugeMetricFamily, "lora_requests_info", "The adapters in use, and when", adapters, time.time()
            )

    def _on_submit(self, generation: Generation) -> None:
        if generation.prepared.adapter:
            self._with_adapters.add(generation)

    def _on_end(self, generation: Generation) -> None:
        self._with_adapters.discard(generation)
        if error := generation.error:
            self._finished["abort" if error.status == 499 else "error"] += len(generation.choices)
            return
        now, arrival = time.monotonic(), generation.arrived_at
        start = generation.started_at or now
        seen = [
            ("e2e_request_latency_seconds", now - arrival),
            ("request_queue_time_seconds", start - arrival),
            ("request_inference_time_seconds", now - start),
            ("request_max_num_generation_tokens", max(choice.tokens for choice in generation.choices)),
        ]
        for choice in generation.choices:
            self._finished[choice.finish_reason or "stop"] += 1
            seen += [
                ("request_prompt_tokens", len(choice.request.prompt)),
                ("request_generation_tokens", choice.tokens),
            ]
            if choice.tokens:
                first, decoding = choice.first_token_at, choice.last_token_at - choice.first_token_at
                seen += [("time_to_first_token_seconds", first - arrival), ("request_decode_time_seconds", decoding)]
                seen.append(("request_prefill_time_seconds", first - start))
            if choice.tokens > 1:
                each = decoding / (choice.tokens - 1)
                seen += [("request_time_per_output_token_seconds", each), ("inter_token_latency_seconds", each)]
        for name, value in seen:
            self._histograms[name].observe(value)


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily], name: str, text: str, labels: dict[str, str], value: float
) -> Metric:
    family = kind(f"vllm:{name}", text, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family
