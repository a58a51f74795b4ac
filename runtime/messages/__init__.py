"""What crosses a border between processes: requests, steps and their encodings."""
