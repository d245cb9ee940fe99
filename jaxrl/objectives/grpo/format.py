"""GRPO's rows: a prompt with as many of its completions as fit, each token with its advantage."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped, UInt16

from jaxrl.collate.rows import Packed
from jaxrl.data.batching.order import in_batches
from jaxrl.data.batching.packing import MicrobatchShape, pack
from jaxrl.data.example import Example, Ids
from jaxrl.data.records.record import ImageInfo
from jaxrl.data.store.dataset import Dataset
from jaxrl.inference.completions import Completions
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.vision.model import VisionLanguageModel
from jaxrl.objectives.batches import BatchStats, Microbatch
from jaxrl.objectives.display.shown import ToolTurn
from jaxrl.objectives.grpo.config import GRPOConfig
from jaxrl.objectives.grpo.turns.images import tiles_in
from jaxrl.objectives.grpo.turns.toolbox import Toolbox, has_environment, has_turns, open_toolbox
from jaxrl.objectives.sampling.format import SampledFormat, by_prompt
from jaxrl.objectives.setup import Setup

ADVANTAGES, SAMPLER_LOGPS, SAMPLER_ROUTES = "advantages", "sampler_logps", "sampler_routes"
"""The extras of each token. Only a model with experts has the last."""
IS_FRESH = "is_fresh"
"""A shared array: whether the weights that are trained drew these samples."""


class GroupFormat(SampledFormat):
    """The rows of a `SampledFormat`, with tools and with what the update must know of each token."""

    def __init__(self, setup: Setup[LanguageModel], config: GRPOConfig) -> None:
        super().__init__(setup, config.max_completion_length, config.num_generations)
        self._config = config
        self.answer_names = [f"completion {number + 1}" for number in range(config.num_generations)]
        self.has_turns, self.has_environment = has_turns(config, setup), has_environment(config, setup)
        self.tool_image_length = (config.max_tool_image_length or 0) if setup.images else 0

    @cached_property
    def toolbox(self) -> Toolbox | None:
        """The tools and environments, if there are any. They need the tokenizer, which a plan may lack."""
        return open_toolbox(self._config, self.setup)

    @property
    def encoding_key(self) -> str:
        # `reward_funcs` take the place of the built-in rewards, and so of their checks of each record.
        settings = [self._config.model_dump(mode="json"), bool(self.setup.reward_funcs)]
        return repr([*settings, self.has_environment, self.toolbox and self.toolbox.schemas])

    @property
    def rows_hold_pixels(self) -> bool:
        """What a frozen tower computed for the sampler serves the update too, unless the reference has its own.

        The features of tools' images are not kept, since nothing but the length limits bounds their number.
        """
        is_frozen = isinstance(self.model, VisionLanguageModel) and self.model.tower_is_frozen
        return not is_frozen or self._config.ref_model is not None or bool(self.tool_image_length)

    def tiles_per_row(self, dataset: Dataset | None, row_length: int) -> int:
        if not self.tool_image_length:
            return super().tiles_per_row(dataset, row_length)
        # No mix of prompts and tools' images has more tiles than a row that is full of the densest.
        densest = 0 if dataset is None else int((dataset.tiles * row_length // dataset.lengths).max())
        return max(densest, self.tool_tiles(row_length))

    def tool_tiles(self, tokens: int) -> int:
        return tiles_in(tokens, self.setup.images.spec) if self.setup.images and self.tool_image_length else 0

    def groups(
        self,
        prompts: Sequence[Example],
        drawn: Completions,
        lengths: Int[np.ndarray, " group"],
        advantages: Float[np.ndarray, " group"],
        row_length: int,
    ) -> Iterator[Example]:
        """A group's completions, each with its own of `prompts`, over as few rows as they need.

        Those with equal prompts share one. A completion of length 0 is masked.
        """
        for prompt, sharing in by_prompt(prompts, np.flatnonzero(lengths).tolist()):
            kept = np.array(sharing)
            for row in pack(lengths[kept].tolist(), row_length - len(prompt.prompt)):
                members = kept[row]
                answers = [np.asarray(drawn.tokens[member, : lengths[member]]) for member in members]
                exists = np.arange(drawn.tokens.shape[1]) < lengths[members, None]
                logps, sampled = drawn.logps[members][exists], drawn.sampled[members][exists]
                each_token = advantages[members].repeat(lengths[members])
                routes = drawn.routes[members][exists] if drawn.routes.size else None
                images = [image for own in drawn.images[members] for image in own]
                yield self._group(prompt, answers, sampled, each_token, logps, routes, images)

    def collate(
        self, examples: Sequence[Example], shape: MicrobatchShape
    ) -> tuple[list[Microbatch[Packed]], BatchStats]:
        microbatches, stats = super().collate(examples, shape)
        return [Microbatch(rows, {IS_FRESH: np.array(True)}) for rows, _ in microbatches], stats

    def stand_ins(self, example: Example, row_length: int) -> list[Example]:
        """Sampling needs weights, so blanks of the greatest length stand for the completions."""
        blanks = [np.zeros(self._completion, np.int32)] * self._group_size
        groups = []
        for answers in in_batches(blanks, (row_length - len(example.prompt)) // self._completion):
            zeros = np.zeros(len(answers) * self._completion)
            groups.append(self._group(example, answers, np.ones(len(zeros), bool), zeros, zeros))
        return groups

    def tool_turns(self) -> list[ToolTurn]:
        return self.toolbox.examples if self.toolbox else []

    def _group(
        self,
        prompt: Example,
        answers: Sequence[Ids],
        sampled: Bool[np.ndarray, " answer_tokens"],
        advantages: Float[np.ndarray, " answer_tokens"],
        logps: Float[np.ndarray, " answer_tokens"],
        routes: UInt16[np.ndarray, "answer_tokens layers"] | None = None,
        images: Sequence[ImageInfo] = (),
    ) -> Example:
        def after_prompt(values: Shaped[np.ndarray, "answer_tokens ..."]) -> Shaped[np.ndarray, "tokens ..."]:
            return np.concatenate([np.zeros((len(prompt.prompt), *values.shape[1:]), values.dtype), values])

        extras = {ADVANTAGES: advantages.astype(np.float32), SAMPLER_LOGPS: logps.astype(np.float32)}
        if layers := self.model.spec.expert_layers:
            extras[SAMPLER_ROUTES] = np.zeros((len(sampled), layers), np.uint16) if routes is None else routes
        return Example(
            prompt.prompt,
            tuple(answers),
            sampled,
            token_extras={name: after_prompt(values) for name, values in extras.items()},
            images=(*prompt.images, *images),
            cuts=prompt.cuts,
        )
