"""In the engine process: the loop, the scheduler, the KV cache's bookkeeping and speculative decoding."""
