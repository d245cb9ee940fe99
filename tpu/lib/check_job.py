"""Builds the run as `jaxrl train` does, short of the data, the weights and the user's code, to meet its refusals."""

import logging
import tempfile
from pathlib import Path
from typing import Any

import jax
from jax.sharding import AbstractMesh

from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.devices.mesh import MeshConfig
from jaxrl.devices.slices import Slice
from jaxrl.errors import UserError
from jaxrl.models.mesh_checks import require_expert_axis_fits
from jaxrl.objectives.config import ObjectiveConfig
from jaxrl.objectives.distill.config import DistillConfig
from jaxrl.objectives.dpo.config import DPOConfig
from jaxrl.objectives.grpo.config import GRPOConfig, RewardConfig, names_a_model
from jaxrl.objectives.reference import ReferenceKeys
from jaxrl.storage import is_remote
from jaxrl.training.config import Config
from jaxrl.training.job import Job
from jaxrl.user_code import names_user_code
from tpu.lib.check_buckets import fetch_description
from tpu.lib.check_paths import is_here, is_hub_id

logger = logging.getLogger("jaxrl.check")


def check_job(config: Config, tpu: Slice | None) -> None:
    """Refuses settings that do not suit the model. A model in a bucket is fetched without its weights."""
    name = config.model.name
    if is_remote(name):
        with tempfile.TemporaryDirectory() as folder:
            if not fetch_description(name, Path(folder)):
                logger.warning(f"model.name: cannot read a model in {name}, so the config is not checked against it.")
                return
            # An adapter is known only from its weights.
            if Path(folder, "adapter_config.json").exists() and not Path(folder, "config.json").exists():
                logger.warning(f"model.name: {name} is an adapter, so the config is not checked against its model.")
                return
            model = config.model.model_copy(update={"name": folder})
            try:
                build(config.model_copy(update={"model": model}), tpu)
            except UserError as error:
                raise UserError(str(error).replace(folder, name.rstrip("/"))) from error
    elif is_hub_id(name) or is_here(name):
        build(config, tpu)


def build(config: Config, tpu: Slice | None) -> None:
    # What lies in a bucket or on the workers' disks is left out. Either may change the tokenizer.
    left_out = {}
    if (adapter := config.model.adapter) and not (is_hub_id(adapter) or is_here(adapter)):
        left_out["adapter"] = None
    if (template := config.model.chat_template_path) and not is_here(template):
        left_out["chat_template_path"] = None
    if left_out:
        left_out |= {"resize_token_embeddings": False, "lora": None}
    objective = with_built_in_losses(config.objective)
    reference = objective.ref_model if isinstance(objective, ReferenceKeys) else None
    if reference and (left_out or not (is_hub_id(reference) or is_here(reference))):
        logger.warning(f"objective.ref_model: {reference} is not checked against the model.")
        objective = objective.model_copy(update={"ref_model": None})
    teacher = objective.teacher if isinstance(objective, DistillConfig) else None
    if teacher and (left_out or not (is_hub_id(teacher) or is_here(teacher))):
        logger.warning(f"objective.teacher: {teacher} is not checked against the model, and so neither is the config.")
        return
    objective = with_readable_reward_models(objective)
    changes = {"model": config.model.model_copy(update=left_out), "objective": objective, "mesh": MeshConfig()}
    job = Job(config.model_copy(update=changes), jax.devices("cpu")[:1], **stand_ins_for_tools(objective))
    _ = job.pretrained.digested_files  # Lists the files of weights, and reads none.
    job.programs(config.train.steps or 1)
    if not left_out:
        job.objective.preparation()
        length, row_format = job.widest_row, job.objective.format
        row_format.largest_example(length)
        job.objective.make_feed(job.mesh, MicrobatchShape(1, length, (0,), row_format.tiles_per_row(None, length)), [])
    if tpu:
        # Whether a microbatch is large enough depends on the slice, of which only the shape is needed.
        sizes = config.mesh.sizes(tpu.chips)
        job.mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes))
        require_expert_axis_fits(job.model, job.mesh)
        _ = job.microbatch_rows


def with_readable_reward_models(objective: ObjectiveConfig) -> ObjectiveConfig:
    """The objective with a built-in reward in the place of each model that is in a bucket or on the workers alone."""
    if not isinstance(objective, GRPOConfig):
        return objective
    rewards = list(objective.rewards)
    for index, name in enumerate(reward.name for reward in objective.rewards):
        if names_a_model(name) and not (is_hub_id(name) or is_here(name)):
            logger.warning(f"objective.rewards: {name} is not checked as a reward model.")
            rewards[index] = RewardConfig(name="length")
    return objective.model_copy(update={"rewards": tuple(rewards)})


def stand_ins_for_tools(objective: ObjectiveConfig) -> dict[str, Any]:
    """Arguments of `Job` that take the place of the user's tools and environment, which building it would import."""

    def tool(query: str) -> str:
        """Stands for the user's tools, so that the chat template is checked for them.

        Args:
            query: Any text.
        """
        return query

    class Environment:
        def reset(self) -> None:
            """Every environment has this method."""

    if not isinstance(objective, GRPOConfig):
        return {}
    return {
        "tools": [tool] if objective.tools else None,
        "environment_factory": Environment if objective.environment else None,
    }


def with_built_in_losses(objective: ObjectiveConfig) -> ObjectiveConfig:
    """The objective with a built-in loss in the place of each of the user's, which building it would run."""
    if isinstance(objective, DPOConfig):
        losses = tuple("sigmoid" if names_user_code(name) else name for name in objective.loss_type)
        return objective.model_copy(update={"loss_type": losses})
    if isinstance(objective, GRPOConfig) and objective.custom_loss:
        return objective.model_copy(update={"loss_type": "dapo"})
    return objective
