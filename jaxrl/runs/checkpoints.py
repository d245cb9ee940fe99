"""Orbax checkpoints: what they hold, and opening them on any mesh, checked."""

import base64
import gzip
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import Array, UInt32

from jaxrl.devices.hosts import from_every_host, from_leader, leader_logger
from jaxrl.errors import RunError, TransientError, UserError
from jaxrl.storage import move_folder, reading

FORMAT_VERSION = 2

logger = leader_logger(__name__)

Trees = dict[str, Any]
"""Named parts of a checkpoint, such as `params`, each a tree of arrays."""


class Checkpoint:
    """A finished step. Its checksums are queued at once, so that saving it later needs no turn on the devices."""

    def __init__(self, step: int, trees: Trees, tokens: int, rollout: Callable[[], bytes] | None = None) -> None:
        """`rollout` gives the samples that further steps are to train on."""
        self.step, self._tokens, self._rollout = step, tokens, rollout
        self.trees = {name: _by_name(tree) for name, tree in trees.items()}
        self._checksums = {name: _checksum(tree) for name, tree in self.trees.items()}

    def items(self) -> ocp.args.Composite:
        checksums = {name: int(checksum) for name, checksum in self._checksums.items()}
        about = {"format_version": FORMAT_VERSION, "tokens": self._tokens, "checksums": checksums}
        if self._rollout:
            about["rollout"] = base64.b64encode(gzip.compress(self._rollout(), compresslevel=1)).decode()
        arrays = {name: ocp.args.PyTreeSave(tree) for name, tree in self.trees.items()}
        return ocp.args.Composite(about=ocp.args.JsonSave(about), **arrays)


class Restored(NamedTuple):
    step: int
    trees: Trees
    tokens: int
    rollout: bytes | None = None


class _Damaged(Exception):
    pass


def saved_steps(folder: epath.Path) -> list[int]:
    """The steps whose save was finished, oldest first."""
    return sorted(ocp.utils.checkpoint_steps(folder)) if folder.exists() else []


def require_checkpoint(folder: epath.Path, step: int | None) -> int:
    """`step` if it is saved, and for None the newest that is. Otherwise it raises `UserError`."""
    if not (steps := saved_steps(folder)):
        raise UserError(f"{folder.parent} has no checkpoint yet. Let the run reach train.save_every steps.")
    # True and 1.0 are equal to step 1, but name no folder.
    if step is not None and (isinstance(step, bool | float) or step not in steps):
        raise UserError(f"{folder.parent} has no checkpoint of step {step!r}. Choose from {steps}.")
    return steps[-1] if step is None else int(step)


def refuse_a_newer_format(version: int, path: epath.Path) -> None:
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, and this jaxrl reads up to {FORMAT_VERSION}. Upgrade jaxrl.")


def restore_newest(folder: epath.Path, abstract: Trees, *, set_aside: bool = False) -> Restored | None:
    """The newest checkpoint that is intact. With `set_aside`, damaged newer ones make way for new saves."""
    steps = from_leader(lambda: saved_steps(folder))
    for step in reversed(steps):
        try:
            restored = _restore(folder, step, abstract)
        except _Damaged as damage:
            logger.warning(f"The checkpoint {folder / str(step)} is damaged ({damage}). Trying the one before.")
            continue
        if set_aside:
            from_leader(lambda: _set_aside(folder, [newer for newer in steps if newer > restored.step]))  # noqa: B023
        return restored
    if steps:
        raise RunError(f"No checkpoint in {folder} can be read. Restore one from a copy, or choose a new output_dir.")
    return None


def restore(folder: epath.Path, step: int | None, abstract: Trees) -> Restored:
    """The checkpoint of that step, or else the newest. If it is damaged, no other is tried."""
    saved = from_leader(lambda: require_checkpoint(folder, step))
    try:
        return _restore(folder, saved, abstract)
    except _Damaged as damage:
        raise RunError(f"The checkpoint {folder / str(saved)} is damaged ({damage}). Choose another step.") from None


def _restore(folder: epath.Path, step: int, abstract: Trees) -> Restored:
    found: dict[str, Any] = {}
    path = folder / str(step)

    def read() -> str | None:
        # The handlers alone: a `Checkpointer` waits at a barrier, which a host whose read failed never reaches.
        try:
            with reading(path):
                about = found["about"] = ocp.JsonCheckpointHandler().restore(path / "about")
                refuse_a_newer_format(about["format_version"], path)
                about["rollout"] = about.get("rollout") and gzip.decompress(base64.b64decode(about["rollout"]))
                for name, tree in abstract.items():
                    wanted = ocp.args.StandardRestore(_by_name(tree))
                    found[name] = ocp.StandardCheckpointHandler().restore(path / name, args=wanted)
        except (UserError, RunError, jax.errors.JaxRuntimeError, MemoryError):
            raise
        except Exception as error:
            cause = cause_of(error)
            if re.search("UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED", cause):
                raise TransientError(f"Cannot read {path}: {cause}. Check the network, and try again.") from error
            if is_denial(cause):
                raise RunError(f"Cannot read {path}: {cause}. Check the permissions.") from error
            return cause
        return None

    if causes := [cause for cause in from_every_host(read) if cause]:
        raise _Damaged(causes[0])
    about = found.pop("about")
    if any(int(_checksum(tree)) != about["checksums"].get(name) for name, tree in found.items()):
        raise _Damaged("its contents do not match their checksum")
    trees = {
        name: jax.tree.map_with_path(lambda keys, _, name=name: found[name][_name(keys)], tree)
        for name, tree in abstract.items()
    }
    return Restored(step, trees, about["tokens"], about["rollout"])


def _set_aside(folder: epath.Path, steps: list[int]) -> None:
    for step in steps:
        move_folder(folder / str(step), folder.parent / "damaged" / f"{step}-{os.urandom(3).hex()}")


def _name(path: jax.tree_util.KeyPath) -> str:
    # Without the places in Optax's tuples, which shift whenever a transformation is added.
    named = tuple(key for key in path if not isinstance(key, jax.tree_util.SequenceKey))
    return jax.tree_util.keystr(named, simple=True, separator=".")


def _by_name(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    by_name = {_name(path): leaf for path, leaf in leaves}
    assert len(by_name) == len(leaves), "Two arrays differ only by their place in a tuple, so one would not be saved."
    return by_name


def _checksum(tree: Any) -> UInt32[Array, ""]:
    # To sum in stages, XLA's CPU backend would first copy every array.
    options = {"xla_disable_hlo_passes": "tree_reduction_rewriter"} if jax.default_backend() == "cpu" else None
    return jax.jit(_sum_of_bits, compiler_options=options)(tree)


def _sum_of_bits(tree: Any) -> UInt32[Array, ""]:
    """Sums of integers do not depend on their order, so this is the same on every mesh."""
    sums = [leaf.view(f"uint{8 * leaf.itemsize}").sum(dtype=jnp.uint32) for leaf in jax.tree.leaves(tree)]
    return sum(sums[1:], sums[0])


def is_denial(cause: str) -> bool:
    return bool(re.search(r"PERMISSION_DENIED|UNAUTHENTICATED|Forbidden|Permission denied|storage\.\S+ access", cause))


def cause_of(error: BaseException) -> str:
    """The gist of an error that Orbax and TensorStore have wrapped in pages of context."""
    while error.__cause__:
        error = error.__cause__
    on_disk = "No space left on device|Disk quota exceeded|File too large|Permission denied"
    if known := re.search(rf"{on_disk}|(The caller|\S+) does not have storage\.\S+ access", str(error)):
        return known[0]
    return (str(error).split(" [")[0].strip() or type(error).__name__).splitlines()[0][:200]
