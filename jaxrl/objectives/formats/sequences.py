"""A decoder's examples with one given answer, and the records that they come from."""

from collections.abc import Sequence

from jaxrl.data.config import SplittingKeys
from jaxrl.data.example import Example
from jaxrl.data.records.pairs import refuse_a_misnamed_prompt
from jaxrl.data.records.record import Record
from jaxrl.data.text.drafts import Draft
from jaxrl.data.text.encoding import Encoder
from jaxrl.errors import UserError
from jaxrl.objectives.formats.base import blank_example
from jaxrl.objectives.formats.decoder import PackedFormat


class SequenceFormat(PackedFormat):
    """An example has one answer."""

    @property
    def data_keys(self) -> Sequence[str]:
        return [*super().data_keys, *SplittingKeys.model_fields]

    def largest_example(self, row_length: int) -> Example:
        return blank_example(1, min(self.setup.max_length, row_length) - 1)


def draft_sequence(encoder: Encoder, record: Record, method: str) -> Draft:
    """Drafts a prompt with its completion, a conversation or a text. `method` names who needs them, for messages."""
    names = [name for name in ("completion", "messages", "text") if name in record.fields]
    if not names:
        raise UserError(
            f"{record.place}: {method} needs the fields 'prompt' and 'completion', or 'messages', or 'text', "
            f"but found {list(record.fields)}. Name the columns in data.columns, as in {{text: NAME}}."
        )
    name = next(filter(record.has, names), names[0])
    content = record.content(name)
    if name == "completion":
        return encoder.answers(record, record.content("prompt"), {name: content})
    if isinstance(content, str) != (name == "text"):
        raise record.error(name, "put plain text in 'text', and a list of messages in 'messages'.")
    refuse_a_misnamed_prompt(record, content, f"Put it into {name!r}, or use 'prompt' and 'completion'.")
    return encoder.text(record, content) if isinstance(content, str) else encoder.conversation(record, content)
