"""Kernels: attention, grouped products for experts, the delta rule and the output head."""
