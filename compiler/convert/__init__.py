"""`llmc convert_weight`: from a checkpoint's tensors to the stored weights."""
