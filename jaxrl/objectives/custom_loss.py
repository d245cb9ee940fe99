"""A loss that the user wrote, named in a config as `file.py:function`."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxrl.errors import UserError
from jaxrl.losses.weighted import widen
from jaxrl.user_code import UserCode, accepted_by, describe, with_source_hash

Arrays = Mapping[str, ArrayLike | None]


class CustomLoss:
    """Calls the function with those of the arrays that it takes, and checks the shape of its result."""

    def __init__(self, code: UserCode, beta: float, unit: str) -> None:
        """The function gives a loss for each `unit`."""
        self._code, self._beta, self._unit = code, beta, unit
        self._function = code.load()

    @property
    def version(self) -> str:
        return with_source_hash(self._code.name, self._function)

    def takes(self, name: str) -> bool:
        return bool(accepted_by(self._function, {name: None}))

    def __call__(self, shape: tuple[int, ...], arrays: Arrays) -> Float[Array, "*shape"]:
        arguments = {**arrays, "beta": self._beta}
        try:
            losses = self._function(**accepted_by(self._function, arguments))
        except (Exception, SystemExit) as error:
            names = ", ".join(f"{name} (None here)" if value is None else name for name, value in arguments.items())
            hint = f"It is compiled by jax.jit, and may take these keywords: {names}."
            raise self._error(f"raised {describe(error)}. {hint}") from error
        is_array = isinstance(losses, jax.Array)
        if not is_array or losses.shape != shape or not jnp.issubdtype(losses.dtype, jnp.floating):
            found = f"{losses.dtype} of shape {losses.shape}" if is_array else f"a {type(losses).__name__}"
            raise self._error(
                f"returned {found}, for inputs of shape {shape}. Return a jax array of floats in that shape, with one "
                f"loss for each {self._unit}: the trainer takes their mean."
            )
        return widen(losses)

    def try_out(self, arrays: Arrays, others: Arrays, trained: Sequence[str]) -> None:
        """Refuses a function that could not train on `arrays`, or whose first row depends on the others.

        `others` are further arrays of the same shapes, and `trained` names those that carry the gradient.
        """

        def losses(arrays: Arrays) -> Float[Array, "rows ..."]:
            return self(np.shape(arrays[trained[0]]), arrays)  # type: ignore[arg-type]

        fewer_rows = jax.tree.map(lambda own, other: np.concatenate([own[:1], other[2:]]), arrays, others)
        first, second = (np.asarray(jax.jit(losses)(each)) for each in (arrays, fewer_rows))
        if not any(map(self.takes, trained)):
            raise self._error(f"does not take {' or '.join(trained)}, so it has no gradient. Compute it from them.")
        if not np.isfinite(first).any():
            raise self._error("gives only NaN or infinity on ordinary inputs. Log-probabilities are negative.")
        if not np.allclose(first[0], second[0], rtol=1e-4, equal_nan=True):
            raise self._error(
                "gives a row a loss that depends on the other rows or on their number, so the result would change "
                "with the microbatches and the mesh. Reduce nothing over the first axis: the trainer takes the mean."
            )
        try:
            gradient = jax.grad(lambda inputs, rest: losses({**rest, **inputs}).sum())
            jax.eval_shape(gradient, {name: arrays[name] for name in trained}, arrays)
        except (ValueError, NotImplementedError) as error:
            raise self._error(f"cannot be differentiated. {error}") from error

    def _error(self, problem: str) -> UserError:
        return UserError(f"{self._code.key}: {self._code.name} in {self._code.path} {problem}")
