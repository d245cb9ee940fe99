"""The sampling engine: a paged KV cache, compiled programs over it, and the scheduler that keeps their slots full."""
