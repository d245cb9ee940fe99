"""Blockwise (flash) attention over the `until` row format: Pallas kernels for TPU, and XLA loops elsewhere."""
