"""In the API process: the engine's client, which supervises the engine process and keeps every request's state."""
