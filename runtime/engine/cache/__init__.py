"""Which sequence holds which part of the caches on the device. Integers only."""
