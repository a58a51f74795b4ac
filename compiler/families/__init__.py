"""A config reader and a weight map for each model family."""
