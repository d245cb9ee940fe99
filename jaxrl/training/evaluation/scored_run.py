"""The run that an evaluation takes its weights from, and whether a config suits it."""

import os
from datetime import datetime

from jaxrl.devices.hosts import from_leader, leader_logger, run_on_all_hosts
from jaxrl.errors import UserError
from jaxrl.models.base import Model, Params, Spec
from jaxrl.objectives.base import REFERENCE
from jaxrl.objectives.feed import TrainerState
from jaxrl.runs.checkpoints import require_checkpoint
from jaxrl.runs.export import description_of, model_of, restore_weights
from jaxrl.runs.folder import RunFolder, had_tower
from jaxrl.runs.log import lines_of
from jaxrl.training.config import Config
from jaxrl.training.config_file import load_config
from jaxrl.training.continuing.manifest import changed_settings
from jaxrl.training.job import Job

logger = leader_logger(__name__)


class ScoredRun:
    """Every host builds it and calls its methods."""

    def __init__(self, name: str | os.PathLike[str], step: int | None) -> None:
        """Refuses a step that has no checkpoint. None stands for the newest that is intact."""
        self._folder, self._step = run_on_all_hosts(lambda: RunFolder(name)), step
        self._manifest = from_leader(self._folder.manifest)
        from_leader(lambda: require_checkpoint(self._folder.checkpoints, step))

    @property
    def started(self) -> datetime:
        """The time that the run gave to chat templates that write the date."""
        return datetime.fromisoformat(self._manifest["started"])

    @property
    def had_tower(self) -> bool:
        return had_tower(self._manifest)

    def with_its_split(self, config: Config) -> Config:
        """`config`, holding out the rows that the run did. Any other split would score rows that it trained on."""
        own = load_config(self._manifest["config"])
        if not own.data.eval_fraction:
            raise UserError(
                f"{self._folder.path} held no rows out, so data.eval_fraction would score rows that it trained on. "
                "Set data.eval."
            )
        if (own.data.eval_fraction, own.train.seed) != (config.data.eval_fraction, config.train.seed):
            logger.warning(
                f"Scoring the rows that the run held out: data.eval_fraction={own.data.eval_fraction} with "
                f"train.seed={own.train.seed}."
            )
        data = config.data.model_copy(update={"eval_fraction": own.data.eval_fraction})
        train = config.train.model_copy(update={"seed": own.train.seed})
        return config.model_copy(update={"data": data, "train": train})

    def restore(self, job: Job, has_frozen_weights: bool) -> tuple[Params, TrainerState]:
        """The trained weights and how far the run was then, if it trained the model that `job` describes."""
        run, name = self._folder, job.config.model.name
        with description_of(run) as trained:
            if trained.spec != job.model.spec:
                raise UserError(f"{run.path} did not start from a model like {name}. Use {run.config}.")
        if has_frozen_weights and from_leader(lambda: job.pretrained.digest) != self._manifest["digests"]["model"]:
            raise UserError(f"{run.path} did not start from {name}, whose frozen weights it needs.")
        if _trained_part(job.model) != _trained_part(model_of(run)):
            raise UserError(f"{run.path} trained other weights than this config's model section. Use {run.config}.")
        restored = restore_weights(run, job.model, job.mesh, self._step)
        return restored.trees["params"], self._progress_at(restored.step)

    def warn_of_other_settings(self, config: Config) -> None:
        """Says so if the scores cannot be compared with those that the run logged."""
        changed = changed_settings(self._manifest, {"config": config.model_dump(mode="json")})
        if changes := [text for key, text in changed.items() if key.startswith(("objective.", "data.", "model.dtype"))]:
            logger.warning(f"These scores are under other settings than the run's: {'; '.join(changes)}.")

    def warn_of_another_reference(self, job: Job) -> None:
        if (reference := job.objective.auxiliary_models().get(REFERENCE)) is None:
            return
        digests, name = self._manifest["digests"], reference.pretrained.name
        if from_leader(lambda: reference.pretrained.digest) == (digests.get("reference") or digests["model"]):
            return
        is_named = digests.get("reference") or reference.pretrained is not job.pretrained
        difference = "was not trained against" if is_named else "did not start from"
        logger.warning(f"{self._folder.path} {difference} {name}, which is the reference for these scores.")

    def _progress_at(self, step: int) -> TrainerState:
        (line,) = from_leader(lambda: lines_of(self._folder.path, step))
        # An older run.json has the run's length only if its config gave one.
        steps = self._manifest.get("steps") or self._manifest["config"]["train"]["steps"] or step
        return TrainerState(step, steps, line.get("epoch", 0.0))


def _trained_part(model: Model[Spec]) -> tuple[Params, float | None]:
    return model.split(model.shapes)[0], model.lora.scale if model.lora else None
