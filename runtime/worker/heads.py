"""A rank's share of the Medusa heads."""

from llmc.runtime.deploy.buffers import scratch_size
from llmc.runtime.deploy.deployment import Compiled
from llmc.runtime.deploy.weight_sources import Source
from llmc.runtime.worker.library import Arena, Library, Tensor
from llmc.runtime.worker.loader import load_parameters
from llmc.runtime.worker.tvm_runtime import ffi


class Heads:
    def __init__(self, library: Library, heads: Compiled, source: Source, rank: int) -> None:
        """`library` is the model's."""
        metadata = heads.metadata
        sizes = metadata.logits_bytes, scratch_size(metadata)
        arena = Arena(library, library.allocate(sum(sizes), False))
        self._workspace, self._scratch = (arena.take((size,)) for size in sizes)
        tensors = load_parameters(library, metadata, source, rank, self._scratch)
        each = len(tensors) // metadata.heads
        self._parameters = [ffi.Array(tensors[first : first + each]) for first in range(0, len(tensors), each)]
        self._vm = library.lend_kernels(heads)
        self._logits = self._vm["logits"]

    def logits(self, head: int, features: Tensor) -> Tensor:
        return self._logits(self._workspace, features, self._scratch, self._parameters[head])
