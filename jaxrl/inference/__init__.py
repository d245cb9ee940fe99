"""Sampling, beam search and `generate`."""
