"""Which steps a run takes, and on which examples."""

from dataclasses import dataclass

from jaxrl.data.batching.order import Order
from jaxrl.data.store.dataset import Dataset
from jaxrl.objectives.base import REFERENCE
from jaxrl.objectives.config import ObjectiveConfig
from jaxrl.objectives.feed import TrainerState
from jaxrl.training.continuing.forking import Fork, ForkSource, origin_of, plan_fork
from jaxrl.training.continuing.manifest import Manifest, manifest_of
from jaxrl.training.job import Job


@dataclass(frozen=True)
class Course:
    order: Order
    objective: ObjectiveConfig
    first_step: int
    """0, or the step from which the run was forked."""
    batch_offset: int
    steps: int
    fork: Fork | None
    manifest: Manifest
    """What the run records when it starts."""

    def batches_of(self, rollout: int) -> list[list[int]]:
        """The examples of each of that rollout's batches, which may lie on both sides of an epoch's end."""
        count = self.objective.batches_per_rollout
        return [self.order[rollout * count + batch + self.batch_offset] for batch in range(count)]

    def progress(self, step: int) -> TrainerState:
        batches = step / self.objective.updates_per_batch + self.batch_offset
        return TrainerState(step, self.steps, batches / self.order.steps_per_epoch)


def plan_course(job: Job, train: Dataset, source: ForkSource | None, resumed: Manifest | None) -> Course:
    """The course of a run that starts from nothing, starts from `source`, or is `resumed`. Every host calls this."""
    order, manifest = job.order(train), manifest_of(job, train)
    if (earlier := source.manifest if source else resumed) and REFERENCE not in job.objective.auxiliary_models():
        # A run that reads no reference hands it on, for a fork that does again.
        manifest["ref_model"] = earlier.get("ref_model")
        manifest["digests"]["reference"] = earlier["digests"].get("reference")
    fork = plan_fork(source, job, train, manifest) if source else None
    origin = fork.origin if fork else origin_of(resumed)
    first_step, offset = (origin.step, origin.batch_offset) if origin else (0, 0)
    steps = job.config.steps(order.steps_per_epoch, offset)
    manifest |= {"steps": steps, "forked_from": origin and origin._asdict()}
    return Course(order, job.config.objective, first_step, offset, steps, fork, manifest)
