"""What it takes for vLLM's launch lines to work."""
