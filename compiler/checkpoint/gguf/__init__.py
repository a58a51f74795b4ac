"""Reads a GGUF file as a checkpoint: its config, its tensors and its tokenizer."""
