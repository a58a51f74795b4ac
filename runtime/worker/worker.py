"""One rank: a library, its share of the weights, and its pages. disco calls these methods on every rank alike."""

import json
import os
from collections import deque
from typing import NamedTuple

import numpy as np
import pydantic

from llmc.abi import IN_PROMPT, SAMPLED_TOKEN
from llmc.errors import LlmcError
from llmc.runtime.deploy.buffers import buffer_sizes, result_bytes
from llmc.runtime.deploy.deployment import Deployment
from llmc.runtime.deploy.planner import estimated_overhead
from llmc.runtime.messages import packing
from llmc.runtime.messages.packing import Shape
from llmc.runtime.messages.step import EngineLimits
from llmc.runtime.system.native import preload_nvidia
from llmc.runtime.system.resources import usable_cores
from llmc.runtime.worker import identity, memory, profiling
from llmc.runtime.worker.adapters import AdapterSlots
from llmc.runtime.worker.caches import Caches
from llmc.runtime.worker.checked_weights import open_weights
from llmc.runtime.worker.heads import Heads
from llmc.runtime.worker.library import Arena, Library, Tensor, host_bytes
from llmc.runtime.worker.loader import load_parameters
from llmc.runtime.worker.tvm_runtime import disco, ffi
from llmc.targets import cuda_gpus


class StagingBuffers(NamedTuple):
    """The host's side of one step in flight. Two alternate, so one is filled while the other runs."""

    event: int
    inputs: Tensor
    samples: Tensor
    input_bytes: memoryview
    sample_bytes: memoryview


class Outputs(NamedTuple):
    """What a step leaves in the workspace until the next."""

    hidden: Tensor
    logits: Tensor  # the last block


class Worker:
    def __init__(self, deployment: Deployment, place: int) -> None:
        """`place` counts the ranks of this host."""
        self._deployment, self.metadata = deployment, deployment.metadata
        self._gpu = deployment.gpus[place] if deployment.gpus else None
        self.rank, self.ranks = place, self.metadata.size("tensor_parallel_shards")
        self._graphs: dict[Shape, tuple[int, Outputs]] = {}
        self._views: dict[Shape, dict[str, Tensor]] = {}
        self._in_flight: deque[tuple[StagingBuffers, int]] = deque()
        self._steps = 0

    # ---- Starting, in this order

    def identify(self, library: str, weights: str) -> str:
        """Checks this host's files against the server's digests, and names this rank's device."""
        self.rank, deployment = disco("worker_rank")() if self.ranks > 1 else 0, self._deployment
        if library != identity.library_digest(deployment):
            raise LlmcError(
                f"{deployment.library} on rank {self.rank} differs from the server's library, or only one has "
                "--random-weights. Give every host the same files, llmc version, --hosts and --speculative-mode."
            )
        first_of_another_host = self.rank and self.rank % deployment.local_ranks == 0
        if first_of_another_host and weights != identity.weights_digest(deployment):
            raise LlmcError(
                f"the weights in {deployment.folder} on rank {self.rank}, or their Medusa heads, differ from the "
                "server's. Copy the server's converted files to every host."
            )
        return identity.device_name(self._gpu)

    def open(self, devices: str) -> None:
        """`devices` has a line for each rank, from `identify`."""
        names = devices.splitlines()
        self._sharers = names.count(names[self.rank])
        if self._gpu is None and self._sharers < self.ranks:
            raise LlmcError("CPU shards share memory, so they must be on one host. Shards on several hosts need CUDA.")
        if self._gpu is not None and self.ranks > 1:
            preload_nvidia("nccl")
            if len(set(names)) < len(names):  # NCCL accepts two ranks on a GPU if it thinks them on two hosts
                os.environ["NCCL_HOSTID"] = f"llmc-rank-{self.rank}"
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
                os.environ.setdefault("NCCL_IB_DISABLE", "1")
        self._threads = max(1, usable_cores() // (self._sharers * self._deployment.replicas))
        self.library = Library(self._deployment, self._gpu or 0, self._threads)

    def new_address(self) -> str:
        return str(self.library.new_address()) if self.rank == 0 else ""

    def connect(self, address: str) -> None:
        self.library.connect(address, self.rank, self.ranks)

    def memory(self) -> str:
        """This rank's DeviceMemory, in JSON."""
        estimate = estimated_overhead(self.metadata)
        if self._gpu is None:
            return json.dumps(memory.of_cpu(self._sharers, estimate))
        free, total = self.library.memory()
        return json.dumps(memory.of_gpu(free, total, cuda_gpus()[self._gpu].integrated, self._sharers, estimate))

    def load(self, engine_limits: str) -> None:
        """Allocate everything, for EngineLimits in JSON."""
        library, metadata = self.library, self.metadata
        limits = pydantic.TypeAdapter(EngineLimits).validate_json(engine_limits)
        spare_indices = self._deployment.engine_config.spare_indices
        buffers, seq_indices = buffer_sizes(metadata, limits, spare_indices), limits.max_num_sequence + spare_indices
        arena = Arena(library, library.allocate(sum(buffers), False))
        self._workspace, self._scratch = arena.take((buffers.workspace,)), arena.take((buffers.scratch,))
        self._inputs, self._samples = arena.take((buffers.inputs,)), arena.take((buffers.samples,))
        self._counts = arena.take((seq_indices, metadata.logit_stride), "int32")
        self._last_tokens = arena.take((seq_indices,), "int32")
        self._replacements = library.part(self._inputs, 0, (0, metadata.hidden_size), "float32")
        if limits.tile_slots and (encoder := metadata.encoder):
            self._pixels = arena.take((encoder.tile_size, encoder.tile_size, 3))
            self._encoder_cache = arena.take(encoder.cache_shape, metadata.dtype)
            self._replacements = arena.take((limits.tile_slots * encoder.tile_tokens, metadata.hidden_size), "float32")
        self._tables, self._caches = limits.tables, Caches(library, limits, spare_indices)
        self._adapters = [AdapterSlots(library, metadata.lora, limits.lora_slots, self.rank)] if metadata.lora else []
        self._stagings = []
        for event in range(2):
            inputs, samples = library.allocate(buffers.inputs, True), library.allocate(buffers.samples, True)
            self._stagings.append(StagingBuffers(event, inputs, samples, host_bytes(inputs), host_bytes(samples)))

        deployment = self._deployment
        share = deployment.random_weights, self.rank % deployment.local_ranks, deployment.local_ranks
        with open_weights(deployment, *share) as source:
            self._parameters = ffi.Array(load_parameters(library, metadata, source, self.rank, self._scratch))
        self._functions = library.functions()
        if heads := deployment.heads:
            with open_weights(heads, *share) as source:
                self._heads = Heads(library, heads, source, self.rank)
        library.finish()

    def capture(self, *sizes: int) -> None:
        """From now on, replay steps of this shape as a CUDA graph."""
        self.library.begin_graph()
        outputs = self._forward(Shape(*sizes))
        self._graphs[Shape(*sizes)] = (self.library.end_graph(), outputs)

    # ---- Steps

    def set_history(self, seq_index: int, prompt: bytes, output: bytes) -> None:
        stride = self.metadata.logit_stride
        counts = np.bincount(np.frombuffer(output, np.int32), minlength=stride).astype(np.uint32)
        prompt_ids = np.frombuffer(prompt, np.int32)
        counts[prompt_ids[prompt_ids < stride]] |= IN_PROMPT
        self.library.write(counts, self.library.part(self._counts, 4 * seq_index * stride, (stride,), "int32"))

    def set_bias(self, start: int, words: bytes) -> None:
        to = self.library.part(self._inputs, 4 * start, (len(words),), "uint8")
        self.library.write(np.frombuffer(bytearray(words), np.uint8), to)

    def edit(self, recounts: bytes, replays: bytes, *moves: bytes) -> None:
        """Lists of RECOUNT and REPLAY records, and one of MOVE records for each table of KV pages; see llmc/abi.py."""
        self._caches.keep(replays, moves)
        if recounts:
            self.library.recount(self._counts, np.frombuffer(bytearray(recounts), np.int32))

    def write_adapter(self, slot: int, matrix: int, *factors: bytes) -> None:
        self._adapters[0].write(slot, matrix, *factors)

    def encode(self, slot: int, pixels: bytes) -> None:
        """Queue the vision encoder on one tile, behind the steps that may still read the slot."""
        library, shared = self.library, (self._scratch, self._parameters)
        library.write(np.frombuffer(bytearray(pixels), np.uint8), self._pixels)
        embeddings = self._functions.encode(self._workspace, self._pixels, self._encoder_cache, *shared)
        size = 4 * embeddings.shape[0] * embeddings.shape[1]
        library.copy(embeddings, library.part(self._replacements, slot * size, (size,), "uint8"), size)

    def start(self, words: bytes, *sizes: int) -> None:
        """Queue a step. On the CPU that runs it."""
        shape, staging = Shape(*sizes), self._upload(words)
        if graph := self._graphs.get(shape):
            self.library.run_graph(graph[0])
        self._outputs = graph[1] if graph else self._forward(shape)
        self._download(self._samples, shape.rows, staging)

    def finish(self) -> bytes:
        """The oldest step's samples. Every rank samples alike, so only the first reports."""
        if self.rank != 0:
            return b""
        staging, sample_bytes = self._in_flight.popleft()
        self.library.wait(staging.event)
        return bytes(staging.sample_bytes[:sample_bytes])

    def run(self, words: bytes, *sizes: int) -> bytes:
        self.start(words, *sizes)
        return self.finish()

    def run_head(self, head: int, words: bytes, *sizes: int) -> bytes:
        """A Medusa head's samples from some rows of the last step."""
        shape, staging = Shape(*sizes), self._upload(words)
        logits = self._heads.logits(head, self._features(shape))
        self._download(self._sample(logits, self._sections(shape)["settings"], shape), shape.rows, staging)
        return self.finish()

    def features(self, words: bytes, *sizes: int) -> np.ndarray:
        """What Medusa heads would be given."""
        self._upload(words)
        return self.library.read(self._features(Shape(*sizes)))

    def inspect(self, words: bytes, *sizes: int) -> dict[str, np.ndarray] | None:
        """Run a step as `start` would, and return its `logits`."""
        shape, staging = Shape(*sizes), self._upload(words)
        kept: dict[str, list[np.ndarray]] = {"logits": [np.empty((0, self.metadata.logit_stride), np.float32)]}
        if shape in self._graphs and shape.rows <= self.metadata.sample_rows:
            graph, outputs = self._graphs[shape]
            self.library.run_graph(graph)
            kept["logits"].append(self.library.read(outputs.logits))
        else:
            self._forward(shape, kept)
        self.library.record(staging.event)
        return {name: np.concatenate(blocks) for name, blocks in kept.items()} if self.rank == 0 else None

    def activations(self, words: bytes, *sizes: int) -> dict[str, np.ndarray] | None:
        """Run a step's layers, and return the captured activations and the residual `stream`."""
        staging, names = self._upload(words), ("stream", *self.metadata.captured)
        arrays = dict(zip(names, map(self.library.read, self._step(Shape(*sizes))), strict=True))
        self.library.record(staging.event)
        return arrays if self.rank == 0 else None

    def profile(self, words: bytes, *sizes: int) -> dict[str, float] | None:
        staging, clock = self._upload(words), profiling.KernelClock(self.library)
        usual, self._functions = self._functions, self.library.functions(clock)
        self._forward(Shape(*sizes))
        self._functions = usual
        self.library.record(staging.event)
        return dict(clock.seconds.most_common()) if self.rank == 0 else None

    def bandwidth(self) -> float:
        return profiling.bandwidth(self.library, self._threads)

    def _upload(self, words: bytes) -> StagingBuffers:
        staging = self._stagings[self._steps % 2]
        self._steps += 1
        self.library.wait(staging.event)
        staging.input_bytes[: len(words)] = words
        self.library.copy(staging.inputs, self._inputs, len(words))
        return staging

    def _download(self, samples: Tensor, rows: int, staging: StagingBuffers) -> None:
        sample_bytes = result_bytes(self.metadata) * rows
        if self.rank == 0:
            self.library.copy(samples, staging.samples, sample_bytes)
            self._in_flight.append((staging, sample_bytes))
        self.library.record(staging.event)

    def _features(self, shape: Shape) -> Tensor:
        hidden, rows = self._outputs.hidden, self._sections(shape)["rows"]
        return self._functions.features(self._workspace, hidden, rows, self._scratch, self._parameters)

    def _sample(self, logits: Tensor, settings: Tensor, shape: Shape) -> Tensor:
        state = (settings, self._sections(shape)["tail"], self._counts, self._last_tokens)
        return self._functions.sample(self._workspace, logits, *state, self._scratch, self._parameters)

    def _sections(self, shape: Shape) -> dict[str, Tensor]:
        if shape not in self._views:
            if len(self._views) > 256:
                self._views.clear()
            placed = packing.sections(shape, self._tables, self.metadata.shared_kv)
            placed = placed | {"tail": (placed["tail"][0], (self._inputs.shape[0] // 4 - placed["tail"][0],))}
            part = self.library.part
            self._views[shape] = {
                name: part(self._inputs, 4 * at, sizes, "int32") for name, (at, sizes) in placed.items()
            }
        return self._views[shape]

    def _step(self, shape: Shape) -> list[Tensor]:
        """The hidden states, and then any captured activations."""
        inputs = (tensor for name, tensor in self._sections(shape).items() if name != "settings")
        state = (self._replacements, self._last_tokens, *self._caches.arguments)
        adapters = (slots.weights for slots in self._adapters)
        return list(self._functions.step(self._workspace, *inputs, *state, *adapters, self._scratch, self._parameters))

    def _forward(self, shape: Shape, kept: dict[str, list[np.ndarray]] | None = None) -> Outputs:
        """Leaves the samples in self._samples."""
        library, inputs, shared = self.library, self._sections(shape), (self._scratch, self._parameters)
        hidden = self._step(shape)[0]

        if self.metadata.pooled:
            library.copy(hidden, self._samples, shape.rows * result_bytes(self.metadata))
            return Outputs(hidden, None)

        def block(tensor: Tensor, first: int, count: int, dtype: str) -> Tensor:
            width = tensor.shape[1]
            return tensor if count == shape.rows else library.part(tensor, 4 * first * width, (count, width), dtype)

        logits = None
        for first in range(0, shape.rows, self.metadata.sample_rows):
            count = min(self.metadata.sample_rows, shape.rows - first)
            logits = self._functions.logits(self._workspace, block(hidden, first, count, "float32"), *shared)
            samples = self._sample(logits, block(inputs["settings"], first, count, "int32"), shape)
            offset, size = SAMPLED_TOKEN.struct.size * first, SAMPLED_TOKEN.struct.size * count
            library.copy(
                samples, library.part(self._samples, offset, (size,), "uint8") if first else self._samples, size
            )
            if kept is not None:
                kept["logits"].append(library.read(logits))
        return Outputs(hidden, logits)
