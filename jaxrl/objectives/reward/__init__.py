"""Reward modelling: its config, its rows and the objective."""
