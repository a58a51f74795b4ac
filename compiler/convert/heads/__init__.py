"""Medusa heads: reading the published files, and fitting new ones."""
