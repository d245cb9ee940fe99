"""A decoder's rows, read back from the arrays that the model gets."""

import base64
import io
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter

import jax
import numpy as np

from jaxrl.collate.rows import PADDING, PROMPT, DecoderInputs, Packed, decoder_rows
from jaxrl.data.images.reader import ImageReader
from jaxrl.data.records.record import ImageInfo
from jaxrl.models.decoder.spec import DecoderSpec, DeltaNetSpec
from jaxrl.objectives.display.masks import draw_mask
from jaxrl.objectives.display.shown import Entry, Image, Kind, Mask, Part, Row, Token
from jaxrl.objectives.display.spelling import Member, Speller
from jaxrl.ops.masking import IGNORE

_THUMBNAIL = 224, 224
_decoder_rows = jax.jit(decoder_rows, static_argnums=1)


@dataclass(frozen=True)
class PackedDisplay:
    speller: Speller
    spec: DecoderSpec
    images: ImageReader | None
    answer_names: Sequence[str]
    scored_kind: Kind
    is_shifted: bool

    def rows(self, packed: Packed, members: Sequence[Member]) -> list[Row]:
        """The rows that are not filler. `packed.example` counts in `members`."""
        arrays = jax.device_get((packed, _decoder_rows(packed, self.is_shifted)))
        used = np.flatnonzero((arrays[0].example != PADDING).any(1))
        return [self._row(members, *jax.tree.map(itemgetter(row), arrays)) for row in used]

    def _row(self, members: Sequence[Member], packed: Packed, inputs: DecoderInputs) -> Row:
        used = int((packed.example != PADDING).sum())
        ids, kinds = packed.tokens[:used].tolist(), np.full(used, "prompt", object)
        kinds[inputs.targets[:used] != IGNORE] = self.scored_kind
        if self.images:
            kinds[np.equal(ids, self.images.spec.image_token)] = "image"
        tokens = self.speller.tokens(ids, list(kinds))
        read = self.speller.tokens(inputs.input_ids[:used].tolist(), ["prompt"] * used)

        entries = []
        for number, group in itertools.groupby(range(used), lambda slot: int(packed.example[slot])):
            example, place, names = members[number]
            slots, parts = list(group), []
            # Nothing comes before an example's first token, so its slot is idle.
            for slot in slots[1:] if self.is_shifted else ():
                tokens[slot] = replace(tokens[slot], input=read[slot], position=int(inputs.positions[slot]))
            for answer, own in itertools.groupby(slots, lambda slot: int(packed.answer[slot])):
                name = "prompt" if answer == PROMPT else (names or self.answer_names)[answer]
                cuts = [cut for cut in example.cuts if cut.part == answer - PROMPT]
                parts.append(Part(name, self.speller.part([tokens[slot] for slot in own], cuts)))
            entries.append(Entry(place, parts, [self._image(image) for image in example.images]))
        if padding := len(packed.tokens) - used:
            entries[-1].parts.append(Part("padding", [Token("padding", count=padding)]))
        return Row("", len(packed.tokens), entries, self._mask(list(kinds), inputs))

    def _mask(self, kinds: Sequence[Kind], inputs: DecoderInputs) -> Mask:
        verb = "predicts" if self.is_shifted else "reads"
        caption = f"Each line is the slot that {verb} one token, and shows the slots that it attends to."
        layers, of_all = self.spec.layer_kinds, f"of the {self.spec.layers} layers"
        for window, count in Counter(kind.window for kind in layers if kind.window).items():
            caption += f" In {count} {of_all}, a sliding window keeps only the last {window:,} positions of these."
        if count := sum(isinstance(kind.block.mixer, DeltaNetSpec) for kind in layers):
            caption += f" In {count} {of_all}, a recurrent state reads the same slots in order, in place of attention."
        return draw_mask(caption, kinds, lambda query, key: (key <= query) & (query < inputs.until[key]))

    def _image(self, image: ImageInfo) -> Image:
        assert self.images
        pixels = self.images.files.decode(image)
        pixels.thumbnail(_THUMBNAIL)
        pixels.save(buffer := io.BytesIO(), "JPEG", quality=80)
        thumbnail = base64.b64encode(buffer.getvalue()).decode()
        return Image(image.path, image.width, image.height, image.tiles, image.tokens, thumbnail)
