"""`jaxrl inspect` in a terminal. All that comes from data goes through `plain` into a `Text`, which has no markup."""

import itertools
import math
import shlex
from collections.abc import Iterator, Sequence

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.segment import Segment, Segments
from rich.table import Column, Table
from rich.text import Text

from jaxrl.objectives.display.masks import evenly
from jaxrl.objectives.display.shown import HIDDEN, MEANINGS, Histogram, Inspection, Kind, Mask, Part, Row, Split, Token
from jaxrl.wording import as_ranges, counted, plain

# Two shades for each kind tell neighbouring tokens apart. Both colours are set, to suit dark and light terminals.
_SHADES: dict[Kind, tuple[str, str]] = {
    "prompt": ("color(254) on color(238)", "color(254) on color(241)"),
    "trained": ("color(231) on color(22)", "color(231) on color(28)"),
    "sampled": ("color(231) on color(22)",) * 2,
    "image": ("color(231) on color(55)",) * 2,
    "cut": ("strike color(224) on color(52)", "strike color(224) on color(88)"),
    "padding": ("dim",) * 2,
}
_BRACKETS = {"trained": "⟦⟧", "cut": "⟪⟫"}
_IN_ASCII = str.maketrans(
    {"⟦": "[[", "⟧": "]]", "⟪": "<<", "⟫": ">>", "↵": "\\n", "→": "\\t", "·": "."}
    | dict(zip("▁▂▃▄▅▆▇█▀", "_.:-=+*#^", strict=True))
)
_RUNS = {"sampled": "to be sampled, at most", "image": "image tokens", "padding": "padding"}
_MASK_STYLES = {"t": "green", "s": "green", "i": "magenta"}
_LONGEST_RUN, _LONGEST_FLAGGED_RUN, _MOST_RANGES, _MOST_LINES = 400, 20, 40, 8
_WIDEST_MASK, _THINNED_MASK, _LABELS = 64, 40, 16


def print_inspection(inspection: Inspection, console: Console | None = None) -> None:
    console = console or Console()
    for item in _Screen(console).everything(inspection):
        console.print(item if console.encoding.startswith("utf") else _encodable(console, item))


def _encodable(console: Console, item: RenderableType) -> Segments:
    """`item` for a terminal that lacks most of Unicode. What it lacks of the data's text is spelt out."""
    segments = []
    for text, style, control in console.render(item):
        encoded = text.translate(_IN_ASCII).encode(console.encoding, "backslashreplace")
        segments.append(Segment(encoded.decode(console.encoding), style, control))
    return Segments(segments)


class _Screen:
    def __init__(self, console: Console) -> None:
        self._console, self._width = console, max(console.width - _LABELS, 10)
        # Without colour, brackets mark what is trained and what is cut.
        self._brackets = _BRACKETS if console.no_color or not console.color_system else {}

    def everything(self, it: Inspection) -> Iterator[RenderableType]:
        run = f"{counted(it.steps, 'step')} of {counted(it.batch_size, 'example')}"
        yield _text(f"What {it.objective} trains on, with {it.model}: {run}", "bold")
        if it.rows:
            keys = ([*self._run([Token(kind, 0, kind)]), _text(f" {MEANINGS[kind]}", "dim")] for kind in it.kinds)
            yield Text("   ").join(Text.assemble(*key) for key in keys)
        for row in it.rows:
            yield from self._row(row, row.title, _LONGEST_RUN)
            if row is it.rows[0]:
                yield from _mask(row.mask)
        for turn in it.tool_turns:
            yield _heading("A turn that calls a tool", ", ".join(turn.tools))
            yield from self._labelled("sampled", _text(turn.call.replace("\n", "↵"), _SHADES["sampled"][0]))
            yield from self._labelled("only read", _text(turn.reply.replace("\n", "↵"), _SHADES["prompt"][0]))
        for row in it.flagged_rows:
            yield from self._row(row, f"Flagged: {row.title}", _LONGEST_FLAGGED_RUN)
        yield _heading("Lengths", f"in tokens, before any cut, over {counted(it.histograms[0].measured, 'example')}")
        yield _histograms(it.histograms)
        yield from (_text(histogram.advice) for histogram in it.histograms if histogram.advice)
        yield _heading("Padding", it.scope_of_padding)
        yield _layouts(it)
        yield from (_text(f"For {x.name}: {shlex.join(x.overrides)}", "dim") for x in it.layouts if x.overrides)
        # Last, since the end is what stays on the screen.
        for split in it.splits:
            yield from _split(split)

    def _row(self, row: Row, title: str, longest_run: int) -> Iterator[RenderableType]:
        yield _heading(title, row.size)
        for entry in row.entries:
            yield _text(entry.place, "dim")
            for image in entry.images:
                size = f"{image.width} x {image.height}, {counted(image.tiles, 'tile')}, {image.tokens:,} tokens"
                yield from self._labelled("image", _text(f"{image.path}: {size}"))
            for part in entry.parts:
                runs = list(_runs(part, longest_run))
                if part.beside_inputs:
                    for label, line in [(part.name, Text()), *self._beside(runs)]:
                        yield from self._labelled(label, line)
                else:
                    yield from self._labelled(part.name, Text.assemble(*(x for run in runs for x in self._run(run))))

    def _labelled(self, label: str, text: Text) -> Iterator[Text]:
        for line in text.wrap(self._console, self._width, overflow="fold"):
            yield Text.assemble((f"  {label}".ljust(_LABELS), "cyan"), line)
            label = ""

    def _beside(self, runs: list[list[Token]]) -> Iterator[tuple[str, Text]]:
        """The decoder's inputs above its labels, in as many pairs of lines as the width needs."""
        inputs, labels = Text(), Text()
        for run in runs:
            for token, below in zip(run, self._run(run), strict=True):
                above = self._run([token.input])[0] if token.input else Text()
                width = max(above.cell_len, below.cell_len) + 1
                if labels and labels.cell_len + width > self._width:
                    yield from [("  input", inputs), ("  label", labels)]
                    inputs, labels = Text(), Text()
                for line, piece in [(inputs, above), (labels, below)]:
                    line.append(piece).append(" " * (width - piece.cell_len))
        if inputs.plain.strip():
            yield "  input", inputs
        yield "  label", labels

    def _run(self, tokens: Sequence[Token]) -> list[Text]:
        """A piece for each of some tokens of one kind."""
        kind, texts = tokens[0].kind, [_spelt(token) for token in tokens]
        if brackets := self._brackets.get(kind):
            texts[0] = brackets[0] + texts[0]
            texts[-1] += brackets[1]
        return [
            Text.assemble((text, _SHADES[kind][at % 2] + (" bold" if token.special else "")))
            for at, (token, text) in enumerate(zip(tokens, texts, strict=True))
        ]


def _runs(part: Part, longest: int) -> Iterator[list[Token]]:
    """The tokens by kind. Long text gives its two ends, but no special token is passed over."""
    for kind, group in itertools.groupby(part.tokens, lambda token: token.kind):
        run: list[Token] = []
        for special, members in itertools.groupby(group, lambda token: token.special):
            text, half = list(members), longest // 2
            if len(text) > longest + half and not special:
                text[half:-half] = [Token(kind, count=sum(token.count for token in text[half:-half]))]
            run += text
        yield run


def _spelt(token: Token) -> str:
    if token.id is None:
        return f"[{token.count:,} {_RUNS.get(token.kind, 'more tokens')}]"
    return plain(token.text).replace("\n", "↵").replace("\t", "→")


def _mask(mask: Mask) -> Iterator[RenderableType]:
    """Two queries to a line of text, in half blocks."""
    chosen = evenly(len(mask.lines), mask.slots if mask.slots <= _WIDEST_MASK else _THINNED_MASK)
    lines = ["".join(mask.lines[query][key] for key in chosen) for query in chosen]
    thinned = ", thinned out" if len(lines) < mask.slots else ""
    yield _text(f"\nThe mask over {counted(mask.slots, 'slot')}{thinned}. {mask.caption}", "dim")
    for upper, lower in itertools.zip_longest(lines[::2], lines[1::2], fillvalue=HIDDEN * len(lines)):
        blocks = "".join("·▄▀█"[2 * (a != HIDDEN) + (b != HIDDEN)] for a, b in zip(upper, lower, strict=True))
        line = Text(f"  {blocks}", _MASK_STYLES.get(max(upper + lower), "blue"), no_wrap=True)
        line.highlight_regex("·+", "dim default")
        yield line


def _histograms(histograms: Sequence[Histogram]) -> Table:
    table = _table("", "", ">median", ">99%", ">longest")
    for it in histograms:
        bars, end = Text(), len(it.counts) * it.bin_width
        for at, count in enumerate(it.counts):
            is_cut = it.limit and at * it.bin_width >= it.limit.value
            bars.append(" ▁▂▃▄▅▆▇█"[math.ceil(8 * count / max(it.counts))], "red" if is_cut else "blue")
        axis = Text.assemble(("0 ", "dim"), bars, (f" {end:,}{'+' * (it.longest > end)}", "dim"))
        table.add_row(it.name, axis, *(f"{x:,}" for x in (it.median, it.percentile_99, it.longest)))
    return table


def _layouts(inspection: Inspection) -> Table:
    table = _table("", ">padding", ">slots a step", ">widest row", "")
    for it in inspection.layouts:
        numbers = f"{it.padding_fraction:.1%}", f"{it.slots_per_step:,.0f}", f"{it.row_length:,}"
        table.add_row(it.name, *numbers, "" if it.overrides else "this config", style="" if it.overrides else "bold")
    return table


def _split(split: Split) -> Iterator[RenderableType]:
    yield _heading(f"{split.name}: {split.source}", f"{split.kept:,} of {counted(split.read, 'record')} kept")
    yield _text(f"Read as {'; '.join(split.shapes)}.")
    yield from map(_text, _first(split.remarks))
    for finding in split.findings:
        count = f"{finding.count:,} {'kept' if finding.kept else 'left out'}"
        yield Text.assemble((count, "bold yellow" if finding.kept else "bold red"), _text(f": {finding.reason}"))
        places = [f"{x.file} {x.unit} {as_ranges(x.numbers, _MOST_RANGES)}" for x in finding.places]
        yield from (Padding(_text(line), (0, 0, 0, 2), expand=False) for line in _first(finding.errors or places))
    if not split.findings:
        yield _text("No record was dropped, cut or suspicious.")


def _first(lines: list[str]) -> list[str]:
    left = len(lines) - _MOST_LINES
    return [*lines[:_MOST_LINES], f"and {left:,} more, which --json lists"] if left > 0 else lines


def _table(*headers: str) -> Table:
    """A header that starts with `>` is that of a column of numbers."""
    columns = (Column(x.lstrip(">"), justify="right" if ">" in x else "left", overflow="fold") for x in headers)
    return Table(*columns, box=None, header_style="dim", pad_edge=False)


def _heading(title: str, note: str) -> Text:
    return Text.assemble("\n", _text(title, "bold"), _text(f"  {note}", "dim"))


def _text(text: str, style: str = "") -> Text:
    return Text(plain(text), style)
