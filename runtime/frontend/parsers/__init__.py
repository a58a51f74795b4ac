"""Output parsers, which find reasoning and tool calls in what a model generates."""
