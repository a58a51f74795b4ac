"""Measures a rank's share of its device, once the rank has started and before it allocates."""

from llmc.runtime.system.resources import MIB, DeviceMemory, available_host_memory, resident_bytes

# Neither the driver nor the kernel says whose the used memory is. This much over the estimate must be someone else's:
# another program on the GPU, or one that has the engine inside it.
_FOREIGN_BYTES = 256 * MIB


def of_cpu(sharers: int, estimated_overhead: int) -> DeviceMemory:
    measured = (held := resident_bytes()) <= estimated_overhead + _FOREIGN_BYTES
    overhead = held if measured else estimated_overhead
    share = available_host_memory() // sharers + overhead
    return DeviceMemory(share, share, overhead, measured)


def of_gpu(free: int, total: int, integrated: bool, sharers: int, estimated_overhead: int) -> DeviceMemory:
    """`free` and `total` are the driver's."""
    if integrated:  # the driver counts the page cache as used, though the kernel would give it up
        free = min(total, available_host_memory())
    free, total = free // sharers, total // sharers
    measured = total - free <= estimated_overhead + _FOREIGN_BYTES
    overhead = total - free if measured else estimated_overhead
    return DeviceMemory(total, free + overhead, overhead, measured)
