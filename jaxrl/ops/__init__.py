"""Kernels: attention and the output head."""
