"""On each rank: the model library, this rank's share of the weights, and its buffers."""
