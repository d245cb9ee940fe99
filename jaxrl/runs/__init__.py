"""The run folder: checkpoints, the lock, the log and exports."""
