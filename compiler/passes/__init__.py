"""What changes a model on its way to a library: quantizing, sharding, and the Relax passes."""
