"""One pass over sources: each record is reshaped, encoded, checked and stored, a batch at a time."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from jaxrl.data.example import Example
from jaxrl.data.records.columns import Renaming, video_or_audio_in
from jaxrl.data.records.limits import shortened
from jaxrl.data.records.pairs import read_pair
from jaxrl.data.records.record import Dropped, NoRoom, Record
from jaxrl.data.records.shapes import Shape, reshape
from jaxrl.data.records.turns import role_of, words_of
from jaxrl.data.sources.base import BadRow, Remark, Source
from jaxrl.data.store.report import DROPPED, SKIPPED, FileReport
from jaxrl.data.store.selection import key_of
from jaxrl.data.store.store import Store, StoreWriter
from jaxrl.data.text.drafts import Draft, Tokens
from jaxrl.data.text.encoding import Encoder
from jaxrl.data.text.overlong import require_whole, too_long
from jaxrl.errors import UserError

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_NEWS = 30
_RECORDS_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 2**21


class NeedsTower(UserError):
    """The data has an image, for a model that was opened without its optional tower. It is never skipped."""

    def __init__(self, place: str) -> None:
        super().__init__(f"{place} has an image, but the vision tower is not loaded. Set model.vision=true.")
        self.place = place


class _Drafted(NamedTuple):
    record: Record
    shape: Shape
    draft: Draft


class _Lost(NamedTuple):
    number: int
    cause: Dropped | UserError


_Batch = list[_Drafted | _Lost]


@dataclass(frozen=True)
class Preparation:
    """How an objective's records become examples."""

    kind: str
    encoder: Encoder
    encode: Callable[[Record], Draft]
    checked: Callable[[Example, Record], Example]
    size: Callable[[Example], int]
    skip_bad_rows: bool
    key: str
    """What the examples follow from, beside the code, the tokenizer and the `data` section. It names their cache."""
    has_tower: bool | None = False
    """Whether the model reads images. With None it could, and the first of them raises `NeedsTower`."""
    refuses_video: bool = True
    """Whether a field of video or audio is refused for a model with a tower. Otherwise it is reported as unused."""

    def write(self, sources: Sequence[Source], renaming: Renaming, writer: StoreWriter) -> Store:
        """Reads, encodes and stores all records of some sources.

        Args:
            sources: The files of one entry of `data.train` or `data.eval`.
            renaming: What `data.columns` says for that entry.
            writer: A writer to which nothing has been added.

        Returns:
            The finished store, with a report on each source.
        """
        reports = [FileReport(source.name, source.unit) for source in sources]
        columns: dict[str, None] = {}
        news = time.monotonic() + _SECONDS_BETWEEN_NEWS
        for file, (source, report) in enumerate(zip(sources, reports, strict=True)):
            shapes: dict[str, None] = {}
            unused: set[str] = set()
            for record, shape, examples in self._examples(source, renaming, report, writer):
                key = self._prompt_key(record, examples[0])
                for example in examples:
                    writer.add(example, file, record.number, self.size(example), key)
                report.kept += 1
                shapes[shape.name] = None
                columns |= dict.fromkeys(record.fields)
                unused.update(shape.ignored, filter(record.has, record.fields.keys() - record.used))
                for note in sorted(record.notes):
                    report.findings.setdefault(note, []).append(record.number)
                if time.monotonic() > news:
                    logger.info(f"Tokenising {record.place}.")
                    news += _SECONDS_BETWEEN_NEWS
            report.shapes = list(shapes)
            report.unused_fields = sorted(unused)
        if problem := renaming.absent():
            raise UserError(f"{sources[0].name}: {problem}")
        return writer.finish(reports, [source.folder for source in sources], list(columns))

    def _examples(
        self, source: Source, renaming: Renaming, report: FileReport, writer: StoreWriter
    ) -> Iterator[tuple[Record, Shape, list[Example]]]:
        def drafts() -> Iterator[_Drafted | _Lost]:
            for item in source.with_remarks():
                if isinstance(item, Remark):
                    report.remarks.append(item.text)
                else:
                    yield self._draft(item, renaming, writer)

        for batch, tokens in self._tokenised(_in_batches(drafts())):
            report.read += len(batch)
            for item in batch:
                if isinstance(item, _Lost):
                    self._lose(item, renaming, report)
                    continue
                try:
                    examples = self._finish(item, [next(tokens) for _ in item.draft.texts])
                except (Dropped, UserError) as cause:
                    self._lose(_Lost(item.record.number, cause), renaming, report)
                else:
                    # What the model cannot read is a fault of the config, and so is never skipped.
                    yield item.record, item.shape, [self.checked(example, item.record) for example in examples]

    def _finish(self, item: _Drafted, tokens: list[Tokens]) -> Iterable[Example]:
        if_too_long, limits = self.encoder.config.if_too_long, self.encoder.limits
        try:
            example = item.draft.finish(tokens)
        except NoRoom as cause:
            if if_too_long == "refuse":
                raise too_long(item.record, str(cause), limits) from cause
            raise
        require_whole(item.record, example, if_too_long, limits)
        return item.draft.split(example) if item.draft.split else [example]

    def _tokenised(self, batches: Iterator[_Batch]) -> Iterator[tuple[_Batch, Iterator[Tokens]]]:
        """The tokenizer needs no GIL, so it works on one batch while Python finishes the last and drafts the next."""
        with ThreadPoolExecutor(1) as pool:
            pending: deque[tuple[_Batch, Future[list[Tokens]]]] = deque()
            for batch in batches:
                texts = [text for item in batch if isinstance(item, _Drafted) for text in item.draft.texts]
                pending.append((batch, pool.submit(self.encoder.tokenize, texts)))
                if len(pending) > 1:
                    batch, tokens = pending.popleft()
                    yield batch, iter(tokens.result())
            for batch, tokens in pending:
                yield batch, iter(tokens.result())

    def _draft(self, row: Record | BadRow, renaming: Renaming, writer: StoreWriter) -> _Drafted | _Lost:
        if isinstance(row, BadRow):
            return _Lost(row.number, UserError(row.message))
        try:
            record, shape = reshape(row, renaming, self.kind, bool(self.encoder.tokenizer.chat_template))
        except (Dropped, UserError) as cause:
            return _Lost(row.number, cause)
        outcome: _Drafted | _Lost
        try:
            self._refuse_video_and_audio(record, writer)
            outcome = _Drafted(record, shape, self.encode(record))
        except (Dropped, UserError) as cause:
            outcome = _Lost(row.number, cause)
        # Also if the record is lost: that depends on the tower, and on files that may change.
        if record.has_images:
            if self.has_tower is None:
                raise NeedsTower(record.place)
            writer.forbid_reuse()
        return outcome

    def _refuse_video_and_audio(self, record: Record, writer: StoreWriter) -> None:
        """To a model that is known to read text alone, such a field is like any other that is not used."""
        if (name := video_or_audio_in(record)) is None:
            return
        writer.forbid_reuse()
        if self.refuses_video and self.has_tower is not False:
            remedy = f"Remove such records, or to train without that field, set data.columns to {{{name}: null}}."
            raise record.error(name, f"jaxrl reads no video or audio. {remedy}")

    def _lose(self, lost: _Lost, renaming: Renaming, report: FileReport) -> None:
        if isinstance(lost.cause, Dropped):
            report.findings.setdefault(f"{DROPPED}{lost.cause}", []).append(lost.number)
            return
        message = shortened(str(lost.cause))
        if self.skip_bad_rows:
            report.findings.setdefault(SKIPPED, []).append(lost.number)
            report.errors.append(message)
            return
        if problem := renaming.absent():
            message += f"\n{problem}"
        elif report.kept:
            message += " To skip such rows, set data.skip_bad_rows=true."
        raise UserError(message) from lost.cause

    def _prompt_key(self, record: Record, example: Example) -> int:
        """Equal for records that ask the same. A decoder's tokens would not do, as long answers cut the prompt."""
        if self.kind not in ("preference", "unpaired", "sft"):
            asked = example.prompt.tobytes()
        elif "prompt" in record.used and record.has("prompt"):
            asked = words_of(record.fields["prompt"]).encode(errors="surrogatepass")
        else:
            whole = next(record.fields[name] for name in ("chosen", "messages", "text") if name in record.used)
            if role_of(whole, -1) == "assistant":
                whole = whole[:-1]
            elif "chosen" in record.used:
                whole = read_pair(record, needs_prompt=False)[0] or whole
            asked = words_of(whole).encode(errors="surrogatepass")
        return key_of(asked + "".join(image.digest for image in example.images).encode())


def _in_batches(items: Iterator[_Drafted | _Lost]) -> Iterator[_Batch]:
    batch, characters = [], 0
    for item in items:
        batch.append(item)
        characters += sum(map(len, item.draft.texts)) if isinstance(item, _Drafted) else 0
        if len(batch) == _RECORDS_AT_ONCE or characters > _CHARACTERS_AT_ONCE:
            yield batch
            batch, characters = [], 0
    yield batch
