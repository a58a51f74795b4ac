"""Output parsers, which find tool calls in what a model generates."""
