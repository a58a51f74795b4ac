"""The operating system: child processes, memory, cores and native libraries."""
