"""Rewards: the built-in ones, the user's functions and reward models."""
