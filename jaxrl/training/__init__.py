"""The config, the optimiser, the step, the loop, evaluation and callbacks."""
