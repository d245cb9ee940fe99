"""Direct preference optimisation: its config, its loss terms and the objective."""
