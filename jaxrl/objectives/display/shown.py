"""What is shown. These field names are also the keys of `jaxrl inspect --json`."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Literal

from jaxrl.wording import counted

Kind = Literal["prompt", "trained", "sampled", "image", "cut", "padding"]
HIDDEN = "."


@dataclass(frozen=True)
class Token:
    kind: Kind
    id: int | None = None
    """None where this stands for `count` slots that are not spelt out."""
    text: str = ""
    """Tokens that hold the bytes of one character give it to the first of them."""
    special: bool = False
    count: int = 1
    input: "Token | None" = None
    """What the decoder reads in order to predict this token."""
    position: int | None = None
    """The position of that input."""


@dataclass(frozen=True)
class Part:
    name: str
    tokens: list[Token]
    beside_inputs: bool = False
    """Whether these are an encoder-decoder's labels, which are drawn under the decoder's inputs."""

    def count(self, *kinds: Kind) -> int:
        return sum(token.count for token in self.tokens if token.kind in kinds)

    @property
    def size(self) -> str:
        kept = self.count("prompt", "trained", "image")
        if not kept:
            return ""
        trained, cut = self.count("trained"), self.count("cut")
        notes = [f"{trained:,} trained"] if 0 < trained < kept else []
        if cut:
            notes.append(f"{cut:,} cut")
        return f"{kept:,} ({', '.join(notes)})" if notes else f"{kept:,}"


@dataclass(frozen=True)
class Image:
    path: str
    width: int
    height: int
    tiles: int
    tokens: int
    thumbnail: str
    """A JPEG in base64, for the pages alone."""


@dataclass(frozen=True)
class Entry:
    """One example, where it lies in a row."""

    place: str
    parts: list[Part]
    images: list[Image] = field(default_factory=list)


@dataclass(frozen=True)
class Mask:
    caption: str
    slots: int
    lines: list[str]
    """A line for each query and a character for each key: `HIDDEN`, or else the first letter of the query's kind.

    With fewer lines than `slots`, both are taken at even distances.
    """


@dataclass(frozen=True)
class Row:
    title: str
    slots: int
    entries: list[Entry]
    mask: Mask

    @property
    def parts(self) -> list[Part]:
        return [part for entry in self.entries for part in entry.parts]

    @property
    def size(self) -> str:
        trained = sum(part.count("trained", "sampled") for part in self.parts)
        padding = sum(part.count("padding") for part in self.parts)
        return f"{self.slots:,} slots: {trained:,} trained, {padding:,} padding"


@dataclass(frozen=True)
class Limit:
    key: str
    value: int
    over: int
    """How many of the measured lengths exceed it."""


@dataclass(frozen=True)
class Histogram:
    """Lengths in tokens, as they were before any cut."""

    name: str
    measured: int
    median: int
    percentile_99: int
    longest: int
    bin_width: int
    counts: list[int]
    """Bin `n` counts the lengths above `n * bin_width`, up to the next multiple."""
    limit: Limit | None = None
    suggested: Limit | None = None

    @property
    def advice(self) -> str:
        if not (self.limit and self.suggested):
            return ""
        now, then = (f"{x.over:,} of {self.measured:,}" if x.over else "none" for x in (self.limit, self.suggested))
        if self.limit.value == self.suggested.value:
            return f"{self.limit.key}={self.limit.value} cuts {now}, and suits this data."
        key = self.limit.key
        return f"{key}={self.limit.value} cuts {now}. Suggested: {key}={self.suggested.value}, which cuts {then}."


@dataclass(frozen=True)
class LayoutCost:
    name: str
    overrides: list[str]
    """What turns the config into this layout. Empty for the config's own."""
    row_length: int
    slots_per_step: float
    padding_fraction: float


@dataclass(frozen=True)
class Places:
    file: str
    unit: str
    numbers: list[int]


@dataclass(frozen=True)
class ShownFinding:
    reason: str
    kept: bool
    count: int
    places: list[Places]
    errors: list[str]
    """What is wrong with each record, where they are malformed."""


@dataclass(frozen=True)
class Split:
    name: str
    source: str
    read: int
    kept: int
    shapes: list[str]
    remarks: list[str]
    findings: list[ShownFinding]


@dataclass(frozen=True)
class ToolTurn:
    """A stand-in for a turn that calls a tool."""

    tools: list[str]
    """The names of all that the prompt offers."""
    call: str
    """What the model writes, which is scored."""
    reply: str
    """What it then reads, which is not."""


@dataclass(frozen=True)
class Inspection:
    objective: str
    model: str
    steps: int
    batch_size: int
    microbatch_rows: int
    refusal: str | None
    """The message with which training would stop, if only malformed records stand in its way."""
    splits: list[Split]
    rows: list[Row]
    flagged_rows: list[Row]
    """The first record of each finding that is still trained on."""
    histograms: list[Histogram]
    layouts: list[LayoutCost]
    measured_steps: int
    samples: bool
    """Whether the run samples its answers, for which the rows have room. The JSON leaves it out."""
    tool_turns: list[ToolTurn] = field(default_factory=list)

    @property
    def kinds(self) -> list[Kind]:
        return kinds_in([*self.rows, *self.flagged_rows])

    @property
    def scope_of_padding(self) -> str:
        steps, rows = counted(self.measured_steps, "step"), counted(self.microbatch_rows, "row")
        sampled = ", with every completion at full length" if self.samples else ""
        return f"over the first {steps}, in microbatches of {rows}{sampled}"

    def as_json(self) -> str:
        """One line of ASCII."""
        shown = dataclasses.asdict(self, dict_factory=lambda x: {k: v for k, v in x if k != "thumbnail"})
        del shown["samples"]
        return json.dumps(shown)


MEANINGS: dict[Kind, str] = {
    "prompt": "read, not scored",
    "trained": "scored by the loss",
    "sampled": "room for a completion",
    "image": "an image's tokens",
    "cut": "removed by a limit",
    "padding": "empty slots",
}


def kinds_in(rows: list[Row]) -> list[Kind]:
    return [kind for kind in MEANINGS if any(part.count(kind) for row in rows for part in row.parts)]
