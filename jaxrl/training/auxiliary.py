"""Auxiliary models, such as the reference: held frozen, or replaced by their scores, which are cached between runs."""

import base64
import functools
import gzip
import hashlib
import io
import zlib
from contextlib import suppress
from dataclasses import dataclass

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
from jaxrl.hub.weights.loading import load_weights
from jaxrl.models.base import Params
from jaxrl.storage import cache_folder, publish_bytes, reading
from jaxrl.training.job import Job
from jaxrl.training.step import FrozenParams, Programs

logger = leader_logger(__name__)

_SCORES_VERSION = 1

Scores = Float[np.ndarray, "examples ..."]


def load_frozen(
    job: Job, programs: Programs, shape: MicrobatchShape, datasets: list[Dataset], cache: epath.Path | None = None
) -> tuple[FrozenParams, list[Dataset]]:
    """Loads the weights that no step changes, and adds to the datasets the scores of the models that are not held.

    `cache` is where scores are kept, if not in `train.cache_dir`.
    """
    policy = job.load_starting_weights(programs.abstract_frozen.policy)
    for name in programs.precompute:
        scorer = _Scorer(job, programs, shape, name, policy, cache or cache_folder(job.config.train.cache_dir))
        datasets = [dataset.with_extra(name, scorer.scores(dataset)) for dataset in datasets]
        # Its weights go before the next model's arrive.
        del scorer
    held = {name: _load(job, programs, name) for name in programs.abstract_frozen.auxiliary}
    return FrozenParams(policy, held), datasets


def _load(job: Job, programs: Programs, name: str) -> Params:
    auxiliary = programs.auxiliary[name]
    return load_weights(
        auxiliary.pretrained, auxiliary.model, programs.models.abstract_own(name), job.config.train.seed
    )


@dataclass(frozen=True)
class _Scorer:
    """One auxiliary model, which is loaded only if the cache lacks its scores."""

    job: Job
    programs: Programs
    shape: MicrobatchShape
    name: str
    policy_frozen: Params
    cache: epath.Path

    def scores(self, dataset: Dataset) -> Scores:
        path = self.cache / self.name / f"{self._key(dataset)}.npy.gz"
        if stored := from_leader(lambda: _read_scores(path)):
            logger.info(f"Read the {self.name} scores of {dataset.report.source} from the cache.")
            return _decoded(base64.b64decode(stored))
        scores = self._compute(dataset)
        from_leader(lambda: _write_scores(path, scores))
        return scores

    @functools.cached_property
    def _params(self) -> Params:
        return self.programs.models.whole(self.name, _load(self.job, self.programs, self.name), self.policy_frozen)

    def _key(self, dataset: Dataset) -> str:
        """Hashes the weights, the architecture, the inputs and the arithmetic. The layout changes only rounding."""
        job, auxiliary = self.job, self.programs.auxiliary[self.name]
        arithmetic = np.dtype(auxiliary.model.dtype).name, job.mesh.devices.flat[0].device_kind
        weights = auxiliary.pretrained.digest, job.config.model.from_scratch and job.config.train.seed
        pixels = job.images and job.images.tiler.processor.to_json_string()
        return hashlib.sha256(repr((_SCORES_VERSION, weights, dataset.digest, pixels, arithmetic)).encode()).hexdigest()

    def _compute(self, dataset: Dataset) -> Scores:
        program, params = self.programs.precompute[self.name], self._params
        batches, done = [], 0
        with progress_bar(f"Scoring with the {self.name}", len(dataset.examples)) as show:
            for examples in in_batches(dataset.examples, self.job.config.train.batch_size):
                microbatches = self.job.objective.collate(examples, self.shape).microbatches
                parts = jax.device_get([program(params, self.programs.place(part)) for part in microbatches])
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
    with harmless("Caching the scores"):
        publish_bytes(path, gzip.compress(file.getvalue()))
