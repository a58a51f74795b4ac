"""Speculative decoding: a proposer drafts the next tokens, and one step of the model checks them all."""
