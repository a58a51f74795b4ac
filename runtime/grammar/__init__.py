"""Structured output: grammars from JSON schemas, and the token masks that enforce them."""
