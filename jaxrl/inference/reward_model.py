"""Scoring answers with a reward model, which has its own tokenizer and chat template."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxrl.collate.rows import PADDING, Packed, decoder_rows
from jaxrl.data.batching.packing import MicrobatchShape, RowMembers, pack, round_up
from jaxrl.data.config import DataConfig
from jaxrl.data.example import Example, check_vocabulary
from jaxrl.data.images.encoding import VisionEncoder
from jaxrl.data.images.reader import ImageReader
from jaxrl.data.records.messages import without_images
from jaxrl.data.records.record import IMAGE_FIELDS, Dropped, Record
from jaxrl.data.text.drafts import Draft
from jaxrl.data.text.encoding import Encoder
from jaxrl.devices import stopping
from jaxrl.devices.costs import microbatch_overhead
from jaxrl.devices.hosts import leader_logger
from jaxrl.devices.placement import abstract_like, local_rows, on_devices, replicated, row_sharding
from jaxrl.devices.sharding import shard_count
from jaxrl.errors import RunError, UserError
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.pretrained import Pretrained
from jaxrl.hub.weights.loading import factors_and_rest, load_weights, require_tensors
from jaxrl.inference.loading import frozen_decoder
from jaxrl.inference.rows import packed_rows
from jaxrl.models.base import Model, Params, Spec
from jaxrl.models.decoder.model import LanguageModel
from jaxrl.models.mesh_checks import require_expert_axis_fits
from jaxrl.models.sizes import expert_shares, experts_of

logger = leader_logger(__name__)

_NARROWEST = 128
"""Rows narrower than this save less than another program costs."""


def open_reward_model(name: str, key: str, *, has_images: bool) -> Pretrained:
    """The files of a reward model, with its tower if there are images for it. `key` gave the name."""
    pretrained = Pretrained(ModelConfig(name=name), key=key, tower=has_images or None, head="stored")
    if not pretrained.is_reward_model:
        raise UserError(
            f"{key}: {name} has no score head. Name a sequence classifier with one label, or train one from this "
            "model with objective.name=reward."
        )
    return pretrained


class RewardModel:
    """A reward model, and how it reads a prompt with its answers. It holds no weights."""

    def __init__(
        self,
        pretrained: Pretrained,
        policy: Model[Spec],
        policy_length: int,
        *,
        has_images: bool,
        max_length: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        now: datetime | None = None,
    ) -> None:
        """It computes as `policy` does at `policy_length`, and reads `max_length` tokens of a prompt and an answer."""
        self.pretrained, self.model = pretrained, frozen_decoder(pretrained, policy, policy_length)
        positions = self.model.spec.max_positions
        self.max_length = min(max_length or positions, positions)
        self._data, self._now = DataConfig(max_length=self.max_length), now
        self._template_options = dict(chat_template_kwargs or {})
        sees_images = has_images and pretrained.has_vision
        self.images = ImageReader(pretrained, self._data, policy.dtype) if sees_images else None

    @cached_property
    def encoder(self) -> Encoder:
        if self.images:
            return VisionEncoder(self.images, self._now)
        return Encoder(self.pretrained.tokenizer, self._data, self._now)

    def slots(self, example: Example) -> int:
        """The room that `example` needs in a row. LLaVA-NeXT leaves out some of its tiles' tokens."""
        return max(len(example), self._tile_slots(example))

    def check_weights(self) -> None:
        """Refuses files that do not hold the model. It reads only their headers."""
        stored = self.pretrained.open_weights(self.model, may_cache=False)
        require_tensors(stored, self.model, factors_and_rest(self.model.shapes)[1])

    def warn_if_text_only(self) -> None:
        """For a caller whose prompts hold images."""
        if not self.images:
            logger.warning(
                f"The reward model {self.pretrained.name} reads text only, and so scores without the images."
            )

    def check(self, record: Record) -> None:
        """Refuses a record whose prompt the model could not read."""
        is_text = not isinstance(record.fields["prompt"], list | tuple)
        if not (is_text or self.pretrained.tokenizer.chat_template):
            raise UserError(
                f"{record.place} holds messages, but the reward model {self.pretrained.name} has no chat template. "
                "Add the one that it was trained with to its folder, as chat_template.jinja."
            )
        try:
            self.draft(record, ["." if is_text else [{"role": "assistant", "content": "."}]])
        except UserError as error:
            raise UserError(f"The reward model {self.pretrained.name} cannot read {error}") from error

    def draft(self, record: Record, answers: Sequence[Any]) -> Draft:
        """Drafts the example of a record's prompt with these answers, each text or messages as the prompt is."""
        named = {f"answer {number}": answer for number, answer in enumerate(answers, 1)}
        kept = ("prompt", *(IMAGE_FIELDS if self.images else ()))
        fields = {name: record.fields[name] for name in kept if name in record.fields}
        # As a record's own, these may hold variables that only the policy's template reads.
        fields["chat_template_kwargs"] = self._template_options
        own = Record(fields | named, record.number, record.place, record.folder)
        prompt = own.content("prompt")
        if isinstance(prompt, list) and not self.images:
            prompt = list(map(without_images, prompt))

        def checked(example: Example) -> Example:
            check_vocabulary(example, own, self.model.spec.vocabulary)
            if self._tile_slots(example) > self.max_length:
                raise Dropped("its images have more tiles than a row")
            return example

        contents = {name: own.content(name) for name in named}
        return self.encoder.sequences(own, prompt, contents, self.pretrained.pad_id, strict=False).then(checked)

    def _tile_slots(self, example: Example) -> int:
        return example.tiles * self.images.spec.tokens_per_tile if self.images else 0


class Scorer:
    """Runs a reward model on a mesh, in packed rows of up to three widths. The weights load at the first call."""

    def __init__(self, reward: RewardModel, mesh: Mesh, width: int) -> None:
        """A row of `width` tokens must hold a prompt with any one of its answers."""
        self.reward, self._mesh = reward, mesh
        model = reward.model
        if experts_of(model):
            require_expert_axis_fits(model, mesh)
        self.abstract_params = model.abstract_params(mesh, model.dtype)
        *narrower, widest = (round_up(width // share, model.length_multiple) for share in (4, 2, 1))
        tokens_per_tile = reward.images.spec.tokens_per_tile if reward.images else 0
        rows = shard_count(mesh, "batch")
        self._shape = MicrobatchShape(
            rows,
            widest,
            tuple(range(rows)),
            tiles=round_up(widest, tokens_per_tile) // tokens_per_tile if tokens_per_tile else 0,
            narrower=tuple(sorted({each for each in narrower if _NARROWEST <= each < widest})),
            overhead=microbatch_overhead(mesh, *expert_shares(model)),
        )
        self._program = model.jit(partial(score_rows, model), mesh, out_shardings=replicated(mesh))

    def __call__(self, examples: Sequence[Example]) -> list[Float[np.ndarray, " answers"]]:
        """The scores of each example's answers. Every host calls this with the same examples, and gets all scores."""
        parts = [(n, members) for n, example in enumerate(examples) for members in self._parts_of(example)]
        pieces = [_with_answers(examples[n], members) for n, members in parts]
        found: list[list[float]] = [[] for _ in pieces]
        for scores, owners in self._run(pieces):
            for score, owner in zip(scores[owners != PADDING], owners[owners != PADDING], strict=True):
                found[owner].append(score)
        results = [np.empty(len(example.answers)) for example in examples]
        for (n, members), own in zip(parts, found, strict=True):
            results[n][members] = own
        if not all(np.isfinite(each).all() for each in results):
            name = self.reward.pretrained.name
            raise RunError(f"The reward model {name} gives non-finite scores. Check its weights.")
        return results

    def lowered(self) -> jax.stages.Lowered:
        """The program for the widest rows. This needs no tokenizer."""
        rows = self._fill([], [[]] * self._shape.rows, self._shape.length)
        return self._program.lower(self.abstract_params, abstract_like(rows, row_sharding(self._mesh)))

    @cached_property
    def _params(self) -> Params:
        return stopping.anywhere(lambda: load_weights(self.reward.pretrained, self.reward.model, self.abstract_params))

    def _parts_of(self, example: Example) -> list[list[int]]:
        """The answers that share a row, and so one copy of the prompt."""
        return pack([len(answer) for answer in example.answers], self._shape.length - len(example.prompt))

    def _run(self, pieces: Sequence[Example]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The results of each microbatch. One runs while the next is prepared."""
        shape = replace(self._shape, local_rows=local_rows(self._mesh, self._shape.rows))
        queued = []
        for width, members in shape.lay_out([self.reward.slots(piece) for piece in pieces], packs=True):
            rows = on_devices(self._fill(pieces, members, width), row_sharding(self._mesh))
            queued.append(stopping.launch(self._program, self._params, rows))
            if len(queued) > 1:
                yield stopping.fetch(queued.pop(0))
        yield from stopping.fetch(queued)

    def _fill(self, pieces: Sequence[Example], members: list[RowMembers], width: int) -> Packed:
        return packed_rows(pieces, members, width, self.reward.images, self._shape.tiles)


def score_rows(
    model: LanguageModel, params: Params, packed: Packed
) -> tuple[Float[Array, "rows length"], Int[Array, "rows length"]]:
    """The score after each token, and the token's example where that is an answer's score."""
    scores, _ = model.rewards_and_route(params, decoder_rows(packed, is_shifted=False))
    return scores, jnp.where(packed.trained, packed.example, PADDING)


def _with_answers(example: Example, members: Sequence[int]) -> Example:
    """`example` with only those answers."""
    trained = example.trained_by_answer
    answers = tuple(example.answers[member] for member in members)
    return replace(example, answers=answers, trained=np.concatenate([trained[member] for member in members]))
