"""Writing a model or an adapter as a folder that transformers or PEFT loads, from any number of hosts."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import jax.numpy as jnp
from etils import epath

from jaxrl.devices.hosts import from_leader, is_leader, run_on_all_hosts
from jaxrl.errors import UserError
from jaxrl.hub import replacing
from jaxrl.hub.adapter import adapter_settings
from jaxrl.hub.card import Card
from jaxrl.hub.folder import ADAPTER_CONFIG, STAGING, as_json, begin_export, finish_export, is_free, replace_description
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.processor import processor_files
from jaxrl.hub.upload import Upload
from jaxrl.hub.weights.loading import tensors_of
from jaxrl.hub.weights.saving import CONCURRENT_UPLOADS, OutputFile, adapter_file, starting_tensors, weight_files
from jaxrl.models.base import Model, Params, Spec
from jaxrl.models.decoder.score_head import has_class_in_transformers
from jaxrl.storage import is_remote

Target: TypeAlias = epath.Path | Upload
"""A folder, local or `gs://`, or a push to the hub."""


def write_model(
    target: Target,
    description: Pretrained,
    model: Model[Spec],
    params: Params,
    dtype: str = "float32",
    *,
    start: Pretrained | None,
    card: Card | None = None,
) -> None:
    """Writes a folder that transformers loads. Every host calls this, and the leader writes.

    `start` supplies the weights that were frozen. `config.json` comes last, so half an export never loads.
    Without a `card`, the folder gets one that says what `description` knows.
    """
    stored = run_on_all_hosts(lambda: starting_tensors(model, start))
    files = weight_files(model, params, jnp.dtype(dtype), stored, writes=is_leader())
    if card is None:
        card = Card(description.name if description.files.repository else None, description.files.revision)
    describe = partial(description.save_description, dtype=dtype)
    _export(target, files, describe, _readme(card, description, model, is_adapter=False), card.summary)


def write_adapter(
    target: Target,
    description: Pretrained,
    model: Model[Spec],
    params: Params,
    base: str | None,
    revision: str | None,
    dtype: str = "float32",
    *,
    card: Card,
) -> None:
    """Writes a folder that PEFT loads, with the tokenizer and any processor, which may not be those of the `base`."""
    settings = adapter_settings(model, tensors_of(model, model.shapes), base, revision)

    def describe(folder: epath.Path) -> None:
        files = processor_files(description.files, description.processor_changes) if description.has_vision else {}
        files[ADAPTER_CONFIG] = settings
        replace_description(folder, description.text_files() | {name: as_json(x) for name, x in files.items()})

    weights = adapter_file(model, params, jnp.dtype(dtype), writes=is_leader())
    _export(target, [weights], describe, _readme(card, description, model, is_adapter=True), card.summary)


def _readme(card: Card, description: Pretrained, model: Model[Spec], *, is_adapter: bool) -> bytes:
    needs_jaxrl = model.is_reward_model and not has_class_in_transformers(description.settings["model_type"])
    return replace(card, needs_jaxrl=needs_jaxrl).render(model, is_adapter=is_adapter)


def require_empty(folder: epath.Path, remedy: str) -> None:
    """Refuses a folder that holds anything but the remains of an export that was cut short."""
    if not from_leader(partial(is_free, folder)):
        raise UserError(f"{folder} already exists. Remove it, or choose {remedy}.")


def _export(
    target: Target, files: Iterable[OutputFile], describe: Callable[[epath.Path], object], card: bytes, summary: str
) -> None:
    """Writes the weights in `files`, the card, and the small files that `describe` puts in a folder."""

    def fill(folder: epath.Path) -> None:
        from_leader(partial(begin_export, folder))
        _write_files(folder, files)
        from_leader(partial(replacing.write_card, folder, card))
        from_leader(partial(describe, folder))
        from_leader(partial(finish_export, folder))

    if isinstance(target, Upload):
        _hand_to_leader(files, target.add)
        from_leader(partial(target.commit, describe, card, summary))
    elif from_leader(partial(replacing.prepare, target)):
        try:
            fill(target / STAGING)
        except Exception as error:
            if is_leader():
                replacing.give_up(target)
            error.add_note(f"The earlier export in {target} is untouched. Replacing it needs room for both.")
            raise
        from_leader(partial(replacing.install, target))
    else:
        fill(target)


def _hand_to_leader(files: Iterable[OutputFile], write: Callable[[OutputFile], None]) -> None:
    for file in files:
        from_leader(partial(write, file))
        # Or it would be held while the next is gathered.
        del file


def _write_files(folder: epath.Path, files: Iterable[OutputFile]) -> None:
    """Writes `files`, to a bucket several at once, since one connection is far slower than the host's network."""
    pool = ThreadPoolExecutor(CONCURRENT_UPLOADS)
    uploads: deque[Future[object]] = deque()

    def wait_until_at_most(count: int) -> None:
        while len(uploads) > count:
            uploads.popleft().result()

    def start(file: OutputFile) -> None:
        name, write = file
        if is_remote(folder):
            wait_until_at_most(CONCURRENT_UPLOADS - 1)
            uploads.append(pool.submit(write, folder / name))
        else:
            write(folder / name)

    try:
        _hand_to_leader(files, start)
        from_leader(partial(wait_until_at_most, 0))
    finally:
        pool.shutdown(wait=False)
