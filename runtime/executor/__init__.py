"""In the engine process: starts the ranks, sends them each step and collects its results."""
