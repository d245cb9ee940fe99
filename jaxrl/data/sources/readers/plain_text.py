"""Text with one record to a line: a single file, or a file of sources beside one of targets."""

import itertools

from jaxrl.data.sources.base import Broken, NumberedRows, Source
from jaxrl.data.sources.file import File
from jaxrl.data.sources.sides import Sides
from jaxrl.errors import UserError


def text_rows(file: File) -> NumberedRows:
    """Reads each line that is not blank as a record with the field `text`."""
    for number, line in file.lines():
        if isinstance(line, Broken):
            yield number, line
        elif line.strip():
            yield number, {"text": line}


def aligned(source: File, target: File, sides: Sides) -> Source:
    """The source that pairs each line of one file with the same line of the other."""

    def fingerprint() -> str | None:
        first, second = source.fingerprint(), target.fingerprint()
        return f"{first} {second}" if first and second else None

    return Source(
        source.name,
        "line",
        lambda: _aligned_rows(source, target, sides),
        fingerprint,
        source.path.parent,
        file_digests=lambda: [source.digest(), target.digest()],
    )


def _aligned_rows(source: File, target: File, sides: Sides) -> NumberedRows:
    # Counted first, since after a lost line every pair is wrong, and any other message would mislead.
    (sources, full_sources), (targets, full_targets) = _count(source), _count(target)
    length = max(full_sources, full_targets)
    if full_sources != full_targets and sources != targets:
        raise UserError(
            f"{source.name} has {full_sources} lines, but {target.name} has {full_targets}. "
            "Each line of one must be paired with the same line of the other."
        )
    for (number, first), (_, second) in itertools.islice(zip(source.lines(), target.lines(), strict=False), length):
        yield number, _fault(source, first) or _fault(target, second) or sides.record(str(first), str(second))


def _count(file: File) -> tuple[int, int]:
    """How many lines it has, with and without the blank ones at its end."""
    number = last = 0
    for number, line in file.lines():
        if isinstance(line, Broken) or line.strip():
            last = number
    return number, last


def _fault(file: File, line: str | Broken) -> Broken | None:
    if isinstance(line, Broken):
        return line._replace(file=file.name)
    return None if line.strip() else Broken("the line is empty. Fill it, or remove it from both files.", file.name)
