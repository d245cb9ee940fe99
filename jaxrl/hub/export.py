"""Writing a model or an adapter as a folder that transformers or PEFT loads, from any number of hosts."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from os import PathLike

import jax.numpy as jnp
from etils import epath

from jaxrl.devices.hosts import from_leader, is_leader, run_on_all_hosts
from jaxrl.errors import UserError
from jaxrl.hub.adapter import adapter_settings
from jaxrl.hub.folder import ADAPTER_CONFIG, as_json, begin_export, finish_export, is_free, replace_description
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.weights.loading import tensors_of
from jaxrl.hub.weights.saving import CONCURRENT_UPLOADS, adapter_file, starting_tensors, weight_files
from jaxrl.models.base import Model, Params, Spec
from jaxrl.storage import is_remote

File = tuple[str, Callable[[PathLike[str]], object]]
"""A name, and the function that writes that file to a local path."""


def write_model(
    folder: epath.Path,
    description: Pretrained,
    model: Model[Spec],
    params: Params,
    dtype: str = "float32",
    *,
    start: Pretrained | None,
) -> None:
    """Writes a folder that transformers loads. Every host calls this, and the leader writes.

    `start` supplies the weights that were frozen. `config.json` comes last, so half an export never loads.
    """
    stored = run_on_all_hosts(lambda: starting_tensors(model, start))
    from_leader(partial(begin_export, folder))
    _write_files(folder, weight_files(model, params, jnp.dtype(dtype), stored, writes=is_leader()))
    from_leader(partial(description.save_description, folder, dtype))
    from_leader(partial(finish_export, folder))


def write_adapter(
    folder: epath.Path,
    description: Pretrained,
    model: Model[Spec],
    params: Params,
    base: str,
    revision: str | None,
    dtype: str = "float32",
) -> None:
    """Writes a folder that PEFT loads, with the tokenizer, whose chat template may not be that of the `base`."""
    settings = as_json(adapter_settings(model, tensors_of(model, model.shapes), base, revision))
    from_leader(partial(begin_export, folder))
    _write_files(folder, [adapter_file(model, params, jnp.dtype(dtype), writes=is_leader())])
    from_leader(lambda: replace_description(folder, description.text_files() | {ADAPTER_CONFIG: settings}))
    from_leader(partial(finish_export, folder))


def require_empty(folder: epath.Path, remedy: str) -> None:
    """Refuses a folder that holds anything but the remains of an export that was cut short."""
    if not from_leader(partial(is_free, folder)):
        raise UserError(f"{folder} already exists. Remove it, or choose {remedy}.")


def _write_files(folder: epath.Path, files: Iterable[File]) -> None:
    """Writes `files`, to a bucket several at once, since one connection is far slower than the host's network."""
    pool = ThreadPoolExecutor(CONCURRENT_UPLOADS)
    uploads: deque[Future[object]] = deque()

    def wait_until_at_most(count: int) -> None:
        while len(uploads) > count:
            uploads.popleft().result()

    def start(file: File) -> None:
        name, write = file
        if is_remote(folder):
            wait_until_at_most(CONCURRENT_UPLOADS - 1)
            uploads.append(pool.submit(write, folder / name))
        else:
            write(folder / name)

    try:
        for file in files:
            from_leader(partial(start, file))
            # Or it would be held while the next is gathered.
            del file
        from_leader(partial(wait_until_at_most, 0))
    finally:
        pool.shutdown(wait=False)
