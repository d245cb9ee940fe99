"""Saving checkpoints in the background, with no program on the devices, which may be busy with a long rollout."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint._src.metadata.array_metadata_store import Store

from jaxrl.devices.hosts import leader_logger, run_on_all_hosts
from jaxrl.errors import RunError, TransientError
from jaxrl.runs.best import Best
from jaxrl.runs.checkpoints import Checkpoint, cause_of, is_denial
from jaxrl.storage import is_remote

logger = leader_logger(__name__)


@dataclass
class Keep(ocp.checkpoint_managers.PreservationPolicy):
    """The newest checkpoint, and then those that `save_every` asked for, so that the clock's do not push them out.

    The best of all that exist is kept besides, so the one before it goes only when that is whole.
    """

    count: int
    save_every: int
    best: Best | None = None
    also: Sequence[int] = ()

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        ranked = sorted(steps, key=lambda step: (step == max(steps), step % self.save_every == 0, step), reverse=True)
        best = self.best.among(steps) if self.best else None
        return [step in (*ranked[: self.count], best, *self.also) for step in steps]


class _Manager(ocp.CheckpointManager):
    def reached_preemption(self, step: int) -> bool:
        # Orbax would ask JAX's preemption service, which is off.
        return False


class Saver:
    """A save that fails is a warning, and the next is waited for. If that fails too, it is an error.

    Every host must make the same calls.
    """

    def __init__(self, folder: epath.Path, resumed_step: int, keep: Keep) -> None:
        self._folder, self._policy = folder, keep
        self.step = resumed_step
        """The newest step that is saved, or on its way."""
        self.whole_step = resumed_step
        self.has_given_up = False
        self._manager: _Manager | None = None
        self._error: Exception | None = None
        self._is_second_try = False
        # Now, so that a stop need not wait for it. A failure shows again at the first save.
        with suppress(Exception):
            self._manager = self._open()

    def save(self, checkpoint: Checkpoint, *, wait: bool = False) -> None:
        """Returns once the arrays are copied to the host. Older checkpoints go only when this one is whole."""
        self.has_failed(wait=True)
        if checkpoint.step == self.step:
            return
        self.step = checkpoint.step
        try:
            self._manager = self._manager or self._open()
            self._manager.save(checkpoint.step, args=checkpoint.items(), force=True)
        except Exception as error:
            self._error = error
        if (wait or self._is_second_try) and self.has_failed(wait=True):
            self.save(checkpoint, wait=True)

    def has_failed(self, *, wait: bool = False) -> bool:
        """Whether the last save has failed: so far, or with `wait` in the end."""
        try:
            run_on_all_hosts(lambda: self._raise_failure(wait))
        except RunError as error:
            self._manager, self._error, self.step = None, None, self.whole_step
            if self._is_second_try:
                self.has_given_up = True
                raise
            logger.warning(f"{str(error).splitlines()[0]} Trying again.")
            self._is_second_try = True
            return True
        if wait and self.step > self.whole_step:
            self.whole_step, self._is_second_try = self.step, False
        return False

    def close(self) -> None:
        if self._manager:
            self._manager.close()

    def _raise_failure(self, wait: bool) -> None:
        try:
            if self._error:
                raise self._error
            if self._manager and wait:
                self._manager.wait_until_finished()
            if self._manager:
                self._manager.check_for_errors()
        except Exception as error:
            cause = cause_of(error)
            problem = f"Cannot save a checkpoint in {self._folder}: {cause}."
            rest = f"resume from step {self.whole_step}, which is intact" if self.whole_step else "start again"
            if is_remote(self._folder) and not is_denial(cause):
                raise TransientError(f"{problem}\nCheck the network, then run the same command to {rest}.") from error
            remedy = "Free some space or mend the permissions"
            raise RunError(f"{problem}\n{remedy}, then run the same command to {rest}.") from error

    def _open(self) -> _Manager:
        # With the hosts named, Orbax's barriers go through the coordinator and not through the devices.
        hosts = ocp.options.MultiprocessingOptions(active_processes=set(range(jax.process_count())))
        # Splitting an array among its replicas would take a program too.
        arrays = ocp.type_handlers.ArrayHandler(
            use_replica_parallel=False, balance_arrays_across_replicas=True, array_metadata_store=Store()
        )
        types = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
        handlers: dict[str, Any] = {
            name: ocp.PyTreeCheckpointHandler(type_handler_registry=types, multiprocessing_options=hosts)
            for name in ("params", "optimizer", "carry")
        }
        handlers["about"] = ocp.JsonCheckpointHandler(multiprocessing_options=hosts)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self._policy,
            cleanup_tmp_directories=True,
            multiprocessing_options=hosts,
            async_options=ocp.options.AsyncOptions(
                post_finalization_callback=lambda: logger.info(f"Step {self.step} is saved.")
            ),
        )
        return _Manager(self._folder, options=options, item_handlers=handlers)
