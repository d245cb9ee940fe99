"""Kahneman-Tversky optimisation: its config, its rows and the objective."""
