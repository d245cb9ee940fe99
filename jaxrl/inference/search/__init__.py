"""Greedy, sampled and beam search for encoder-decoders."""
