"""In the API process: the HTTP server."""
