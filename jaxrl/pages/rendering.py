"""Filling the templates."""

import itertools
from typing import Any

import jinja2
from markupsafe import Markup

from jaxrl import __version__
from jaxrl.errors import UserError
from jaxrl.objectives.display.shown import HIDDEN, MEANINGS, Inspection, Mask
from jaxrl.storage import locate, publish_text
from jaxrl.wording import as_ranges, counted, plain


def render(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(values)


def write_inspection(inspection: Inspection, name: str) -> None:
    if (path := locate(name)).is_dir():
        raise UserError(f"--html: {path} is a folder. Name a file, such as inspect.html.")
    publish_text(path, render("inspection.html", it=inspection))


def _strokes(mask: Mask) -> dict[str, str]:
    """For each kind of query, an SVG path with a stroke for each run of keys that a query sees."""
    paths = dict.fromkeys(MEANINGS, "")
    kinds = {kind[0]: kind for kind in MEANINGS if kind != "padding"}
    for y, line in enumerate(mask.lines):
        x = 0
        for letter, run in itertools.groupby(line):
            width = len(list(run))
            if letter != HIDDEN:
                paths[kinds[letter]] += f"M{x} {y}h{width}v1H{x}"
            x += width
    return {kind: path for kind, path in paths.items() if path}


def _as_text(value: Any) -> Any:
    """Applied to all that a template writes, before it is escaped. `Markup` is a macro's output, which has been."""
    return plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters |= {"ranges": as_ranges, "counted": counted, "strokes": _strokes, "commas": "{:,.0f}".format}
_ENVIRONMENT.globals |= {"version": __version__, "meanings": MEANINGS}
