"""Blockwise (flash) attention over the `until` row format: Pallas kernels for TPU, and XLA loops elsewhere."""

from jaxrl.ops.attention.attention import LENGTH_MULTIPLES, Kernel, blockwise_attention

__all__ = ["LENGTH_MULTIPLES", "Kernel", "blockwise_attention"]
