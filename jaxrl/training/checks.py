"""What a run checks and reports before its weights load."""

from collections.abc import Mapping

from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.store.dataset import Dataset
from jaxrl.devices.hosts import from_leader, leader_logger, require_agreement
from jaxrl.errors import UserError
from jaxrl.hub.new_tokens import untrained_token_warnings
from jaxrl.models.undivided import sharding_warnings
from jaxrl.training.config import Config, flatten, resume_settings
from jaxrl.training.job import Job

logger = leader_logger(__name__)


def check_schedule(config: Config, steps: int, has_eval: bool) -> None:
    """Refuses an evaluation or a profile that would never happen in a run of that many steps."""
    if config.train.eval_every and not has_eval:
        raise UserError("train.eval_every is set, but there is nothing to evaluate. Set data.eval.")
    if (window := config.train.profile_steps) and window[0] > steps:
        raise UserError(f"train.profile_steps starts after the last step. Start it at {steps} or before.")
    if config.optimizer.warmup_steps >= steps:
        logger.warning(f"optimizer.warmup_steps covers all {steps} steps, so the rate never reaches its peak.")


def require_hosts_to_agree(job: Job, datasets: Mapping[str, Dataset], shape: MicrobatchShape) -> None:
    def facts() -> dict[str, object]:
        shared = flatten(job.config.model_dump(mode="json", include={"objective", "train", "mesh"}))
        del shared["train.cache_dir"]
        digests = {f"the {split} data": dataset.digest for split, dataset in datasets.items()}
        model = {"the model": [job.pretrained.digest, *job.pretrained.stop_ids], "the row length": shape.length}
        return resume_settings(job.config) | shared | digests | model

    require_agreement(facts)


def log_findings(job: Job, datasets: Mapping[str, Dataset]) -> None:
    """Logs what was read, and where the model will not train as its user may expect."""
    for dataset in datasets.values():
        for line in dataset.report.summary():
            logger.info(line)
    warnings = [*job.model.warnings, *sharding_warnings(job.model, job.mesh)]
    if job.pretrained.adapter:
        warnings += job.pretrained.adapter.warnings(job.model.naming)
    warnings += from_leader(lambda: list(untrained_token_warnings(job.pretrained, job.model)))
    for warning in warnings:
        logger.warning(warning)
