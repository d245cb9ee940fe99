"""The Flax models, as pure functions of a dict of weights."""
