"""Reward functions: the built-in ones, the user's, and calling them."""
