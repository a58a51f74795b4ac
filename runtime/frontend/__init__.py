"""In the API process, on any thread: from a prompt to token ids, and from token ids to events."""
