"""The reference model: held as a frozen copy, or replaced by its scores, which are cached between runs."""

import base64
import functools
import gzip
import hashlib
import io
import zlib
from contextlib import suppress

import jax
import numpy as np
from etils import epath
from jaxtyping import Float

from jaxrl.data.batching.order import in_batches
from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.store.dataset import Dataset
from jaxrl.devices.hosts import from_leader, leader_logger
from jaxrl.devices.progress import progress_bar
from jaxrl.errors import RunError
from jaxrl.harmless import harmless
from jaxrl.models.base import Params, merge
from jaxrl.storage import cache_folder, publish, reading
from jaxrl.training.job import Job
from jaxrl.training.step import FrozenParams, Programs

logger = leader_logger(__name__)

_SCORES_VERSION = 1

Scores = Float[np.ndarray, "examples answers"]


def load_fixed(
    job: Job, programs: Programs, grid: MicrobatchShape, datasets: list[Dataset], cache: epath.Path | None = None
) -> tuple[FrozenParams, list[Dataset]]:
    """The frozen weights and the reference, and the datasets, which a reference that is not held has scored.

    `cache` is where scores are kept, if not in `train.cache_dir`.
    """
    frozen = job.load_starting_weights(programs.abstract_fixed.frozen)
    load = functools.cache(lambda: job.load_starting_weights(programs.abstract_reference))

    def with_scores(dataset: Dataset) -> Dataset:
        path = (cache or cache_folder(job.config.train.cache_dir)) / "reference" / _scores_name(job, dataset)
        if stored := from_leader(lambda: _read_scores(path)):
            logger.info(f"Read the reference scores of {dataset.report.source} from the cache.")
            return dataset.with_reference(_decoded(base64.b64decode(stored)))
        scores = _score(job, programs, grid, dataset, merge(load(), frozen))
        from_leader(lambda: _write_scores(path, scores))
        return dataset.with_reference(scores)

    if job.objective.reference == "precomputed":
        datasets = [with_scores(dataset) for dataset in datasets]
    return FrozenParams(frozen, load() if job.objective.reference == "held" else None), datasets


def _scores_name(job: Job, dataset: Dataset) -> str:
    """From the weights, the architecture, the inputs and the arithmetic. The layout changes only rounding."""
    arithmetic = np.dtype(job.model.dtype).name, job.mesh.devices.flat[0].device_kind
    weights = job.pretrained.digest, job.config.model.from_scratch and job.config.train.seed
    pixels = job.objective.images and job.objective.images.tiler.processor.to_json_string()
    key = hashlib.sha256(repr((_SCORES_VERSION, weights, dataset.digest, pixels, arithmetic)).encode())
    return f"{key.hexdigest()}.npy.gz"


def _score(job: Job, programs: Programs, grid: MicrobatchShape, dataset: Dataset, params: Params) -> Scores:
    batches, done = [], 0
    with progress_bar("Scoring with the reference", len(dataset.examples)) as show:
        for examples in in_batches(dataset.examples, job.config.train.batch_size):
            microbatches = job.objective.collate(examples, grid).microbatches
            parts = jax.device_get([programs.answer_logps(params, programs.place(part)) for part in microbatches])
            batches.append(np.stack(parts)[:, : len(examples)].sum(axis=0, dtype=np.float32))
            done += len(examples)
            show(done)
    return np.concatenate(batches)


def _read_scores(path: epath.Path) -> str | None:
    """The file in base64, for the other hosts, if it is there and its checksum holds."""
    with suppress(OSError, EOFError, ValueError, zlib.error, RunError):
        with reading(path):
            contents = path.read_bytes()
        _decoded(contents)
        return base64.b64encode(contents).decode()
    return None


def _decoded(contents: bytes) -> Scores:
    return np.load(io.BytesIO(gzip.decompress(contents)))


def _write_scores(path: epath.Path, scores: Scores) -> None:
    np.save(file := io.BytesIO(), scores)
    with harmless("Caching the reference scores"):
        publish(path, lambda local: local.write_bytes(gzip.compress(file.getvalue())))
