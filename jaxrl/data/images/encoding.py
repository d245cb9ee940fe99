"""Text with images as token ids, in which each image is one placeholder until it is fitted."""

from collections.abc import Mapping
from datetime import datetime

from jaxrl.data.images.fitting import ImageFitter
from jaxrl.data.images.placeholders import all_parts, attach_images
from jaxrl.data.images.reader import ImageReader
from jaxrl.data.records.record import Content, Messages, Record
from jaxrl.data.text.drafts import Draft, Tokens
from jaxrl.data.text.encoding import Encoder
from jaxrl.data.text.templates import Templates


class VisionEncoder(Encoder):
    """An `Encoder` that also checks a record's images, and gives each its block of tokens."""

    def __init__(self, reader: ImageReader, now: datetime | None = None) -> None:
        super().__init__(reader.pretrained.tokenizer, reader.config, now)
        self.reader = reader
        self.fitter = ImageFitter(reader)
        self._protected = [reader.tiler.placeholder_id]
        self._special = self._pattern_of(set(self.tokenizer.all_special_tokens) - {reader.tiler.placeholder})
        self._templates = Templates(self.tokenizer, reader.config.chat_template_kwargs, self.now, reader.spelling)
        reader.tiler.try_out()

    def answers(self, record: Record, prompt: Content, answers: Mapping[str, Content]) -> Draft:
        self._refuse_images_in(record, answers)
        return super().answers(record, self._with_images(record, prompt), answers)

    def sequences(
        self,
        record: Record,
        prompt: Content,
        answers: Mapping[str, Content],
        pad_id: int | None,
        *,
        strict: bool = True,
    ) -> Draft:
        self._refuse_images_in(record, answers)
        return super().sequences(record, self._with_images(record, prompt), answers, pad_id, strict=strict)

    def conversation(self, record: Record, messages: Messages) -> Draft:
        return super().conversation(record, attach_images(record, messages, self.reader))  # type: ignore[arg-type]

    def prompt(self, record: Record, prompt: Content) -> Draft:
        return super().prompt(record, self._with_images(record, prompt))

    def text(self, record: Record, text: str) -> Draft:
        attach_images(record, text, self.reader)
        if record.images:
            remedy = "Use 'prompt' and 'completion', or 'messages'."
            raise record.error("text", f"plain text cannot go with images. {remedy}")
        return super().text(record, text)

    def _refuse_images_in(self, record: Record, answers: Mapping[str, Content]) -> None:
        for name, answer in answers.items():
            if any("text" not in x or self.reader.tiler.placeholder in x["text"] for x in all_parts(answer)):
                raise record.error(name, "it holds an image or its placeholder. Move that to the prompt.")

    def _with_images(self, record: Record, prompt: Content) -> Content:
        prompt = attach_images(record, prompt, self.reader)
        return self.reader.tiler.for_tokenizer(prompt) if isinstance(prompt, str) else prompt

    def _refuse_images(self, record: Record, content: Content) -> None:
        pass

    def _opened(self, content: Content, tokens: Tokens) -> Tokens:
        # These models' templates leave BOS to the processor.
        return super()._opened("", tokens)
