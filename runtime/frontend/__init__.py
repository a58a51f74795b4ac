"""In the API process, on any thread: from a request to token ids, and from token ids back to text."""
