"""A TPU recipe's models as their sizes alone, since Llama's own files are gated."""

from jaxrl.training.config import flatten
from jaxrl.training.config_file import load_config


def with_shapes(recipe):
    """The overrides that put a folder of `shapes/` in the place of each model that the recipe names."""
    settings = flatten(load_config(recipe).model_dump())
    keys = [key for key in ("model.name", "objective.teacher") if key in settings]
    return [f"{key}={recipe.parent / 'shapes' / settings[key].split('/')[1]}" for key in keys]
