"""Where a run starts and ends: resuming, making it longer, and forking."""
