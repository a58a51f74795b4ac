"""A memory plan, as a table and as JSON."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from llmc.metadata import Metadata
from llmc.runtime.deploy.cache_sizes import CacheSizes
from llmc.runtime.deploy.engine_config import EngineConfig
from llmc.runtime.messages.request import longest_sequence
from llmc.runtime.messages.step import (
    PAGE_TOKENS,
    EngineLimits,
)
from llmc.runtime.system.resources import MIB, DeviceMemory


class Line(NamedTuple):
    name: str
    nbytes: int
    estimate: bool = False


class _Pool(NamedTuple):
    name: str
    pages: int
    page_bytes: int


@dataclass(frozen=True)
class Plan:
    metadata: Metadata
    engine_config: EngineConfig
    memory: DeviceMemory
    limits: EngineLimits
    fixed: tuple[Line, ...]  # all but the cache
    cache: CacheSizes

    @property
    def budget(self) -> int:
        return budget_of(self.memory, self.engine_config)

    @property
    def lines(self) -> tuple[Line, ...]:
        snapshots = [Line("state snapshots", self.limits.snapshots * self.cache.state_bytes)] * self.limits.has_state
        return (*self.fixed, *(Line(pool.name, pool.pages * pool.page_bytes) for pool in self._pools), *snapshots)

    @property
    def _pools(self) -> list[_Pool]:
        """Those that take memory."""
        windows = zip(self.cache.windows, self.limits.window_pools, strict=True)
        return [
            *([_Pool("KV cache", self.limits.pages, self.cache.page_bytes)] if self.cache.page_bytes else []),
            *(_Pool(f"KV cache, window {pool.window}", pool.pages, group.page_bytes) for group, pool in windows),
        ]

    @property
    def total(self) -> int:
        return sum(line.nbytes for line in self.lines)

    def as_json(self) -> dict[str, Any]:
        """Sizes are bytes, and per shard."""
        return {
            "device": self.metadata.target.device,
            "tensor_parallel_shards": self.metadata.size("tensor_parallel_shards"),
            "device_bytes": self.memory.total,
            "budget_bytes": self.budget,
            "total_bytes": self.total,
            "lines": [{"name": name, "bytes": nbytes, "estimate": estimate} for name, nbytes, estimate in self.lines],
            "kv_cache_tokens": self._pools[0].pages * PAGE_TOKENS,
            "kv_bytes_per_token": self._pools[0].page_bytes // PAGE_TOKENS,
            "kv_windows": [
                {
                    "window": pool.window,
                    "tokens": pool.pages * PAGE_TOKENS,
                    "bytes_per_token": group.page_bytes // PAGE_TOKENS,
                }
                for group, pool in zip(self.cache.windows, self.limits.window_pools, strict=True)
            ],
            "full_context_sequences": self.cache.sequences_held(self.limits, self.limits.context_window_size),
            "kv_cache_dtype": self.metadata.kv_dtype,
            "activation_dtype": self.metadata.dtype_overrides["activation_dtype"],
            "state_bytes": self.cache.state_bytes,
            "state_snapshots": self.limits.snapshots,
            "padding_share": round(self.metadata.padding_share, 4),
            "max_num_sequence": self.limits.max_num_sequence,
            "prefill_chunk_size": self.limits.prefill_chunk_size,
            "context_window_size": self.limits.context_window_size,
        }

    def table(self) -> str:
        metadata, limits, engine_config = self.metadata, self.limits, self.engine_config
        shards = metadata.size("tensor_parallel_shards")
        each = f", for each of {shards} shards" if shards > 1 else ""
        basis = f"{engine_config.gpu_memory_utilization:g} of {self.memory.total / MIB:,.0f} MiB"
        if self.budget == self.memory.free:
            basis = f"all that is free, less than {basis}"
        dtype = metadata.kv_dtype
        padding = f"; {metadata.padding_share:.1%} is padding and copies" if metadata.padding_share > 0.001 else ""
        notes = {
            **{
                name: f"{pages * PAGE_TOKENS:,} tokens at {nbytes // PAGE_TOKENS:,} bytes ({dtype})"
                for name, pages, nbytes in self._pools
            },
            "weights": f"{metadata.fingerprint.get('quantization.name', '')}{padding}",
            "weights' INT8 copy": "for activation_dtype=int8",
            "recurrent states": f"{limits.max_num_sequence} of {self.cache.state_bytes / MIB:,.1f} MiB",
            "state snapshots": f"{limits.snapshots}, for prefix reuse" if limits.snapshots else "no prefix is reused",
            "LoRA adapters": f"{limits.lora_slots} of rank {metadata.lora.rank}" if metadata.lora else "",
            "budget": basis,
        }
        rows = [
            f"  {name:<24}{nbytes / MIB:>11,.1f} MiB  {'estimate' if estimate else notes.get(name, '')}".rstrip()
            for name, nbytes, estimate in (*self.lines, Line("total", self.total), Line("budget", self.budget))
        ]
        heading = f"Memory plan on {metadata.target.device} ({metadata.target.arch}){each}, mode {engine_config.mode}"
        settings = (
            f"  max_num_sequence {limits.max_num_sequence}, prefill_chunk_size {limits.prefill_chunk_size}, "
            f"context_window_size {limits.context_window_size}"
        )
        longest = longest_sequence(limits)
        if (self.cache.windows or longest < limits.context_window_size) and self.total <= self.budget:
            held = self.cache.sequences_held(limits, longest)
            settings += f"\n  A sequence can have up to {longest:,} tokens, and the cache holds {held} of that length."
        return "\n".join((heading, *rows, settings))


def budget_of(memory: DeviceMemory, engine_config: EngineConfig) -> int:
    return min(int(memory.total * engine_config.gpu_memory_utilization), memory.free)
