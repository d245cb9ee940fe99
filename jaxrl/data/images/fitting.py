"""Text and images under one budget.

Text is cut while each image is still one placeholder, so a block can never be split.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxrl.data.example import Example
from jaxrl.data.images.reader import ImageReader
from jaxrl.data.records.record import Dropped, ImageInfo, Record
from jaxrl.data.text.fitting import LOST_LAST_TURNS, Answer, Fitter, Prompt, shorten, with_answers
from jaxrl.errors import UserError


class ImageFitter(Fitter):
    """A `Fitter` that first gives images fewer tiles, and only then truncates text."""

    def __init__(self, reader: ImageReader) -> None:
        super().__init__(reader.config)
        self.reader = reader
        self._image_token = reader.tiler.placeholder_id

    def fit(self, record: Record, prompt: Prompt, answers: Sequence[Answer] = ()) -> Example:
        self._check_placeholders(record, prompt, answers)
        if not record.images or self.config.image_length_mode == "text_only":
            return self._expanded(super().fit(record, prompt, answers), record.images)

        length, in_prompt = len(prompt.ids), prompt.ids.count(self._image_token)
        # A conversation gives up its last turns, with their images, before its first question is cut.
        for end in _turn_ends(answers):
            later = answers[0].ids[:end].count(self._image_token) if answers else 0
            images = record.images[: in_prompt + later]
            while length > (room := min(self._rooms(images, in_prompt, end).values(), default=length)):
                if not self._shrink_the_largest(images):
                    break
            if length <= self._rooms(images, in_prompt, end).get("max_length", length):
                break
        if any(info.tiling for info in images):
            record.notes.add("an image has fewer tiles, to fit the length limit")
        if any(end < len(answer.ids) for answer in answers):
            record.notes.add(LOST_LAST_TURNS)
        # Some of the question must be left.
        if length > room and (fixed := prompt.fixed(prompt.passages())) >= room:
            raise self._too_long(record, images, in_prompt, end, fixed, length)
        kept = shorten(record, prompt, room, room)
        return self._expanded(with_answers(kept, answers, end) if answers else kept, images)

    def _check_placeholders(self, record: Record, prompt: Prompt, answers: Sequence[Answer]) -> None:
        # Gemma 3's placeholder is another token than the one that takes an embedding.
        token = self.reader.spec.image_token
        if token != self._image_token and (token in prompt.ids or any(token in answer.ids for answer in answers)):
            text = self.reader.tiler.text_of(token)
            raise UserError(f"{record.place}: it holds {text} outside an image's block. Remove that token.")
        if any((np.equal(ids, self._image_token) & trained).any() for ids, trained in answers):
            raise UserError(f"{record.place}: an assistant's turn holds an image. Move it to a user's turn.")
        count = prompt.ids.count(self._image_token) + sum(answer.ids.count(self._image_token) for answer in answers)
        if count != len(record.images):
            raise UserError(
                f"{record.place}: it has {len(record.images)} image(s), but the chat template writes {count} "
                "placeholder(s) before the last answer. Put each image into a user's turn, or mend the template."
            )

    def _rooms(self, images: list[ImageInfo], in_prompt: int, answer: int) -> dict[str, int]:
        """How long the prompt may be under each limit, with one token for each of its images."""
        growth = [info.tokens - 1 for info in images]
        rooms = {"max_length": self.config.max_length - answer - sum(growth)} if answer else {}
        if self.config.max_prompt_length:
            rooms["max_prompt_length"] = self.config.max_prompt_length - sum(growth[:in_prompt])
        return rooms

    def _shrink_the_largest(self, images: list[ImageInfo]) -> bool:
        """Gives the largest image that can take it the next smaller tiling, and says whether there was one."""
        for index in sorted(range(len(images)), key=lambda index: -images[index].tokens):
            if smaller := self.reader.smaller(images[index]):
                images[index] = smaller
                return True
        return False

    def _too_long(
        self, record: Record, images: list[ImageInfo], in_prompt: int, answer: int, fixed: int, length: int
    ) -> Exception:
        if "drop" in (self.config.if_images_too_long, self.config.if_too_long):
            return Dropped("its images leave no room for its text, even with the fewest tiles")
        key, room = min(self._rooms(images, in_prompt, answer).items(), key=lambda item: item[1])
        counted, limit = images if key == "max_length" else images[:in_prompt], getattr(self.config, key)
        subject = "the image takes" if len(counted) == 1 else f"the {len(counted)} images take"
        rest = f"the chat template {fixed - in_prompt}, the question {length - fixed}"
        rest += f", the answer {answer}" if key == "max_length" else ""
        return UserError(
            f"{record.place}: even with the fewest tiles, {subject} {sum(x.tokens for x in counted)} tokens ({rest}), "
            f"but data.{key} is {limit}.\nRaise data.{key} to {limit + length - room}, limit the text alone with "
            "data.image_length_mode=text_only, or leave such records out with data.if_images_too_long=drop."
        )

    def _expanded(self, example: Example, images: list[ImageInfo]) -> Example:
        """`example` with a block for each placeholder. An image whose turn was cut off goes with it."""
        remaining = iter(images)
        used, parts, widths = [], [], []
        for ids in (example.prompt, *example.answers):
            positions = np.flatnonzero(ids == self._image_token)
            own = [next(remaining) for _ in positions]
            used += own
            widths.append(np.ones(len(ids), int))
            widths[-1][positions] = [info.tokens for info in own]
            parts.append(np.repeat(ids, widths[-1]))
            if own:
                blocks = np.concatenate([self.reader.image_tokens(info).ids for info in own])
                parts[-1][parts[-1] == self._image_token] = blocks
        return replace(
            example,
            prompt=parts[0],
            answers=tuple(parts[1:]),
            trained=np.repeat(example.trained, np.concatenate(widths)[len(example.prompt) :]),
            images=tuple(used),
            cuts=tuple(cut._replace(at=int(widths[cut.part][: cut.at].sum())) for cut in example.cuts),
        )


def _turn_ends(answers: Sequence[Answer]) -> list[int]:
    """The lengths to which the answers may be cut without parting a turn, longest first."""
    if len(answers) != 1:
        return [max((len(answer.ids) for answer in answers), default=0)]
    return answers[0].turn_ends[::-1]
