"""Checks the jaxtyping annotations of functions as they are called. The package itself never pays for this."""

import functools
import importlib
import inspect
import sys
import types
import typing
from pathlib import Path

import jax
import numpy as np
from jaxtyping import AbstractArray, jaxtyped

ROOT = Path(__file__).parents[1]


def is_array(annotation):
    return isinstance(annotation, type) and issubclass(annotation, AbstractArray)


def is_record(annotation):
    return isinstance(annotation, type) and hasattr(annotation, "_fields")


def has_shapes(annotation):
    if is_record(annotation):
        return any(map(has_shapes, annotation.__annotations__.values()))
    origin = typing.get_origin(annotation)
    if origin in (tuple, typing.Union, types.UnionType):
        return any(map(has_shapes, typing.get_args(annotation)))
    return is_array(annotation)


def matches(value, annotation):
    """Whether the arrays in `value` are as annotated. A name of an axis has one size in a call, or in a named tuple."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if is_array(annotation):
        # A NumPy array may stand for one of JAX's, and so may a reference inside a kernel.
        if isinstance(value, np.ndarray | jax.Ref) and annotation.array_type is jax.Array:
            value = jax.numpy.zeros(value.shape, jax.typeof(value).dtype)
        return isinstance(value, annotation)
    if origin in (typing.Union, types.UnionType):
        if not isinstance(value, jax.Array | np.ndarray | tuple):
            return not all(map(has_shapes, parts))
        return any(matches(value, part) for part in parts if has_shapes(part))
    if origin is tuple:
        parts = parts[:1] * len(value) if parts[-1] is ... else parts
        return all(matches(item, part) for item, part in zip(value, parts, strict=True) if has_shapes(part))
    with jaxtyped("context"):
        fields = annotation.__annotations__.items()
        return isinstance(value, annotation) and all(matches(getattr(value, x), y) for x, y in fields if has_shapes(y))


def checked(function, mistakes):
    """`function`, which now enters itself in `mistakes`, with a description of each annotation that is wrong."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        wrong = mistakes.setdefault(function, {})
        result = function(*args, **kwargs)
        values = signature.bind(*args, **kwargs).arguments | {"return": result}
        with jaxtyped("context"):
            for name, value in values.items():
                annotation = function.__annotations__.get(name)
                if has_shapes(annotation) and not matches(value, annotation):
                    wrong[name] = f"{function.__qualname__}: {name} is not {annotation}, in {describe(values)}"
        return result

    return wrapper


def describe(values):
    def short(value):
        return jax.typeof(value).str_short() if isinstance(value, jax.Array | np.ndarray) else type(value).__name__

    return {name: jax.tree.map(short, x) if isinstance(x, tuple) else short(x) for name, x in values.items()}


def annotated_functions(packages):
    """The functions and methods in these packages of jaxrl that have shapes in their annotations."""
    paths = [path for package in packages for path in sorted(ROOT.glob(f"jaxrl/{package}/**/[!_]*.py"))]
    modules = [importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts)) for path in paths]
    return {
        value
        for module in modules
        for _, _, value in members(module)
        if value.__module__ == module.__name__ and any(map(has_shapes, value.__annotations__.values()))
    }


def members(module):
    """`(owner, name, function)` for the functions in `module` and the methods of its own classes."""
    classes = [x for x in vars(module).values() if isinstance(x, type) and x.__module__ == module.__name__]
    return [
        (owner, name, x) for owner in (module, *classes) for name, x in vars(owner).items() if inspect.isfunction(x)
    ]


def check_calls(functions, monkeypatch):
    """Swaps in checked `functions` wherever jaxrl names them. Returns the dict in which they enter themselves."""
    mistakes = {}
    for module in [module for name, module in sys.modules.items() if name.partition(".")[0] == "jaxrl"]:
        for owner, name, function in members(module):
            if function in functions:
                monkeypatch.setattr(owner, name, checked(function, mistakes))
    return mistakes
