"""A batch's rows, read back from what `collate` and the compiled collators hand to the model."""

import base64
import io
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.collate.rows import PADDING, PROMPT, Packed, decoder_rows
from jaxrl.collate.seq2seq import seq2seq_inputs
from jaxrl.data.batching.order import in_batches
from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.example import Example, ImageInfo
from jaxrl.data.store.dataset import Dataset
from jaxrl.objectives.base import Batch, Objective
from jaxrl.objectives.display.masks import draw_mask, evenly
from jaxrl.objectives.display.shown import Entry, Image, Kind, Part, Row, Token
from jaxrl.objectives.display.spelling import Speller
from jaxrl.objectives.formats.decoder import DecoderObjective
from jaxrl.objectives.formats.encoder_decoder import EncoderDecoderObjective
from jaxrl.objectives.grpo.objective import GRPO, Group
from jaxrl.objectives.plm.objective import PLM
from jaxrl.ops.masking import IGNORE
from jaxrl.training.step import Programs

_THUMBNAIL = 224, 224
_decoder_rows = jax.jit(decoder_rows)
_seq2seq_inputs = jax.jit(seq2seq_inputs, static_argnums=(1, 2))


class Member(NamedTuple):
    example: Example
    place: str


def collated(
    objective: Objective[Any], grid: MicrobatchShape, dataset: Dataset, indices: Sequence[int]
) -> tuple[Batch, list[Member]]:
    """The batch of these examples with every host's rows and no pixels, and what its example numbers stand for."""
    members = [Member(dataset.examples[index], dataset.place(index)) for index in indices]
    if isinstance(objective, GRPO):
        members = [Member(group, place) for x, place in members for group in _at_full_length(objective, x, grid)]
    whole = MicrobatchShape(grid.rows, grid.length, tuple(range(grid.rows)))
    return objective.collate([member.example for member in members], whole), members


def _at_full_length(objective: GRPO, prompt: Example, grid: MicrobatchShape) -> Iterator[Group]:
    """Sampling needs weights, so blanks of the greatest length stand for the completions."""
    blank = np.zeros(objective.config.max_completion_length, np.int32)
    for answers in in_batches([blank] * objective.group_size, (grid.length - len(prompt.prompt)) // len(blank)):
        count = len(answers) * len(blank)
        trained, values = np.ones(count, bool), np.zeros((count, 2))
        yield Group(prompt.prompt, tuple(answers), trained, images=prompt.images, cuts=prompt.cuts, values=values)


@dataclass(frozen=True)
class RowReader:
    programs: Programs
    grid: MicrobatchShape
    dataset: Dataset

    def read(self, indices: Sequence[int], count: int, title: str | None = None) -> list[Row]:
        """Up to `count` rows of the batch of these examples, which is the first step's unless it has a title."""
        if isinstance(self._objective, PLM):
            rows = list(self._stream_rows(self._objective, indices, count))
        else:
            batch, members = collated(self._objective, self.grid, self.dataset, indices)
            read = self._seq2seq_row if isinstance(self._objective, EncoderDecoderObjective) else self._decoder_row
            each = (read(_taken(x.rows, [row]), members) for x in batch.microbatches for row in range(self.grid.rows))
            rows = list(itertools.chain.from_iterable(itertools.islice(filter(None, each), count)))
        return [replace(row, title=title or f"Step 1, {row.title or f'row {n}'}") for n, row in enumerate(rows, 1)]

    @property
    def _objective(self) -> Objective[Any]:
        return self.programs.objective

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self._objective.pretrained.tokenizer)

    def _decoder_row(self, rows: Any, members: Sequence[Member]) -> list[Row]:
        """No row for filler, and two for a pair in the concatenated layout."""
        assert isinstance(self._objective, DecoderObjective)
        stacked = self._objective.packed(rows)
        stacked, inputs = jax.device_get((stacked, _decoder_rows(stacked)))
        return [
            self._packed_row(_taken(stacked, row), _taken(inputs, row), members)
            for row in np.flatnonzero((stacked.example != PADDING).any(1))
        ]

    def _packed_row(self, packed: Packed, inputs: Any, members: Sequence[Member]) -> Row:
        objective, used = self._objective, int((packed.example != PADDING).sum())
        ids, kinds = packed.tokens[:used].tolist(), np.full(used, "prompt", object)
        kinds[inputs.targets[:used] != IGNORE] = "sampled" if isinstance(objective, GRPO) else "trained"
        if objective.images:
            kinds[np.equal(ids, objective.images.spec.image_token)] = "image"
        tokens = self._speller.tokens(ids, list(kinds))
        read = self._speller.tokens(inputs.input_ids[:used], ["prompt"] * used)

        entries = []
        for number, slots in itertools.groupby(range(used), lambda slot: int(packed.example[slot])):
            (example, place), (first, *others), parts = members[number], slots, []
            # Nothing comes before an example's first token, so its slot is idle.
            for slot in others:
                tokens[slot] = replace(tokens[slot], input=read[slot], position=int(inputs.positions[slot]))
            for answer, own in itertools.groupby([first, *others], lambda slot: int(packed.answer[slot])):
                cuts = [cut for cut in example.cuts if cut.part == answer - PROMPT]
                parts.append(Part(self._name(answer), self._speller.part([tokens[slot] for slot in own], cuts)))
            entries.append(Entry(place, parts, [self._image(each) for each in example.images]))
        if padding := len(packed.tokens) - used:
            entries[-1].parts.append(Part("padding", [Token("padding", count=padding)]))

        caption = "Each line is the slot that predicts one token, and shows the slots that it attends to."
        if windows := [kind.window for kind in objective.model.spec.layer_kinds if kind.window]:
            caption += f" Layers with a sliding window see only the last {min(windows):,} positions of these."
        mask = draw_mask(caption, list(kinds), lambda query, key: (key <= query) & (query < inputs.until[key]))
        return Row("", len(packed.tokens), entries, mask)

    def _seq2seq_row(self, rows: Any, members: Sequence[Member]) -> list[Row]:
        spec, speller = self._objective.model.spec, self._speller
        batch = {key: x[0] for key, x in jax.device_get(_seq2seq_inputs(rows, spec.pad_id, spec.start_id)).items()}
        if batch["ids"] == PADDING:
            return []
        example, place = members[batch["ids"]]

        def part(number: int, tokens: list[Token], width: int) -> list[Token]:
            padding = [Token("padding")] * (width - len(tokens))
            return speller.part(tokens + padding, [cut for cut in example.cuts if cut.part == number])

        source = batch["input_ids"][batch["attention_mask"] > 0]
        parts = [Part("source", part(0, speller.tokens(source, ["prompt"] * len(source)), len(batch["input_ids"])))]
        owners = [0] * len(source)
        for number, (inputs, labels) in enumerate(zip(batch["decoder_input_ids"], batch["labels"], strict=True), 1):
            count = int((labels != IGNORE).sum())
            read = speller.tokens(inputs[:count], ["prompt"] * count)
            scored = speller.tokens(labels[:count], ["trained"] * count)
            tokens = [replace(token, input=read[at], position=at) for at, token in enumerate(scored)]
            parts.append(Part(self._name(number - 1), part(number, tokens, len(labels)), beside_inputs=True))
            owners += [number] * count

        owner = np.array(owners)
        mask = draw_mask(
            "Every slot sees the whole source. A label's slot also sees the decoder's inputs up to its own.",
            ["trained" if number else "prompt" for number in owners],
            lambda query, key: (owner[key] == 0) | ((owner[key] == owner[query]) & (key <= query)),
        )
        return [Row("", batch["input_ids"].size + batch["labels"].size, [Entry(place, parts)], mask)]

    def _stream_rows(self, objective: PLM, indices: Sequence[int], count: int) -> Iterator[Row]:
        # A draw follows from the stream alone, so one row to a microbatch gives what any mesh does.
        batch, members = collated(objective, replace(self.grid, rows=1), self.dataset, indices)
        draw = jax.jit(lambda microbatch: objective.draw(microbatch, self.programs.keys(np.uint32(0))[0]))
        reused = objective.sizes.reuse_len
        for stream in evenly(len(members), count):
            microbatch = batch.microbatches[stream]
            drawn = {key: x[0] for key, x in jax.device_get(draw(microbatch)).items()}
            kinds: list[Kind] = ["trained" if is_target else "prompt" for is_target in drawn["target_mapping"].any(0)]
            tokens = self._speller.tokens(drawn["input_ids"], kinds)
            split = int((microbatch.rows.segment_ids == 0).sum())
            parts = [Part("reused", tokens[:reused]), Part("A", tokens[reused:split]), Part("B", tokens[split:])]
            mask = draw_mask(
                "Each line is a token, and shows the tokens that it sees, memory aside. A target does not see itself.",
                kinds,
                lambda query, key, hidden=drawn["perm_mask"]: ~hidden[query, key],  # type: ignore[misc]
            )
            title = f"stream {stream + 1}" + ", read backwards" * bool(microbatch.rows.is_reversed[0])
            yield Row(title, len(tokens), [Entry(f"from {members[stream].place}", parts)], mask)

    def _name(self, answer: int) -> str:
        if answer == PROMPT:
            return "prompt"
        names = {"preference": "rejected" if answer else "chosen", "prompt": f"completion {answer + 1}"}
        return (names | {"seq2seq": "target"}).get(self._objective.record_kind, "answer")

    def _image(self, image: ImageInfo) -> Image:
        assert self._objective.images
        pixels = self._objective.images.files.decode(image)
        pixels.thumbnail(_THUMBNAIL)
        pixels.save(buffer := io.BytesIO(), "JPEG", quality=80)
        thumbnail = base64.b64encode(buffer.getvalue()).decode()
        return Image(image.path, image.width, image.height, image.tiles, image.tokens, thumbnail)


def _taken(rows: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], rows)
