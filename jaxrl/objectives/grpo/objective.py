"""Group relative policy optimisation (Shao et al. 2024, arXiv:2402.03300)."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from jax.sharding import Mesh

from jaxrl.collate.rows import Packed
from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.example import Example
from jaxrl.data.records.record import Record
from jaxrl.data.store.dataset import Dataset
from jaxrl.data.text.drafts import Draft
from jaxrl.hub.pretrained import Pretrained
from jaxrl.models.base import Params
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.objectives.base import REFERENCE, AuxiliaryModel, Objective
from jaxrl.objectives.batches import Context, Losses, Microbatch
from jaxrl.objectives.grpo.config import TRAINER_ARGUMENTS, GRPOConfig
from jaxrl.objectives.grpo.feed import RolloutFeed
from jaxrl.objectives.grpo.format import GroupFormat
from jaxrl.objectives.grpo.rewards.models import make_scorer, open_reward_models
from jaxrl.objectives.grpo.rewards.scoring import Rewards
from jaxrl.objectives.grpo.update import load_custom_loss, policy_loss, term_weights
from jaxrl.objectives.reference import open_reference
from jaxrl.objectives.sampling.format import read_prompt
from jaxrl.objectives.setup import Setup
from jaxrl.user_code import with_source_hash


class GRPO(Objective[GRPOConfig, GroupFormat]):
    model_class = LanguageModel
    record_kind = "prompt"

    def __init__(self, config: GRPOConfig, setup: Setup[LanguageModel]) -> None:
        super().__init__(config, setup)
        self._custom_loss = load_custom_loss(config)
        self._reference_files, self._reference = open_reference(config.ref_model, setup)
        self._reward_models = open_reward_models(config, setup)

    @cached_property
    def rewards(self) -> Rewards:
        toolbox = self.format.toolbox
        return Rewards(self.config, self.setup.reward_funcs, toolbox.rewards if toolbox else (), self._reward_models)

    def make_format(self) -> GroupFormat:
        return GroupFormat(self.setup, self.config)

    def encode(self, record: Record) -> Draft:
        if clash := next((name for name in TRAINER_ARGUMENTS if name in record.fields), None):
            raise record.error(clash, "reward functions get an argument of that name from the trainer. Rename it.")
        if toolbox := self.format.toolbox:
            toolbox.complete(record)
        prompt = read_prompt(record)
        self.rewards.check(record)
        record.used.update(record.fields)
        if toolbox:
            return toolbox.encode(self.format.encoder, record)
        return self.format.encoder.prompt(record, prompt).then(lambda example: replace(example, record=record))

    def term_weights(self, examples: Sequence[Example]) -> dict[str, float]:
        """For groups of which none was skipped. The feed weighs a rollout itself."""
        completions = sum(len(group.answers) for group in examples)
        tokens = sum(int(group.trained.sum()) for group in examples)
        return term_weights(self.config, completions, tokens, tokens)

    def loss(self, params: Params, microbatch: Microbatch[Packed], context: Context) -> Losses:
        model = self.format.model
        reference = (self._reference, context.auxiliary[REFERENCE]) if self.config.beta else None
        completions = self.setup.batch_size * self.config.num_generations
        return policy_loss(self.config, self._custom_loss, model, params, reference, microbatch, completions)

    def auxiliary_models(self) -> dict[str, AuxiliaryModel]:
        return {REFERENCE: AuxiliaryModel(self._reference_files, self._reference)} if self.config.beta else {}

    def feed_models(self) -> list[Pretrained]:
        return [model.pretrained for model in self._reward_models.values()]

    def make_feed(self, mesh: Mesh, shape: MicrobatchShape, datasets: Sequence[Dataset]) -> RolloutFeed:
        scorers = [make_scorer(model, mesh, datasets) for model in self._reward_models.values()]
        return RolloutFeed(self.config, self.format, self.rewards if datasets else None, scorers, mesh, shape, datasets)

    def resume_facts(self) -> dict[str, list[str] | list[int]]:
        facts: dict[str, list[str] | list[int]] = {
            "rewards": [with_source_hash(name, function) for name, function in self.rewards.functions.items()],
            "stop_ids": list(self.setup.pretrained.stop_ids),
        }
        if self._reward_models:
            facts["reward_models"] = [f"{x.name} (weights {x.digest[:8]})" for x in self.feed_models()]
        if self._custom_loss:
            facts["losses"] = [self._custom_loss.version]
        if self.format.toolbox:
            facts["tools"] = self.format.toolbox.versions
        return facts
