"""Filling the templates. The objectives take seconds to import, and a comparison needs none, so they come late."""

import itertools
from typing import TYPE_CHECKING, Any

import jinja2
from etils import epath
from markupsafe import Markup

from jaxrl import __version__
from jaxrl.errors import UserError
from jaxrl.pages.comparison import Comparison
from jaxrl.pages.curves import Chart, stroke
from jaxrl.pages.metrics import figure
from jaxrl.storage import locate, publish_text
from jaxrl.wording import as_ranges, counted, plain

if TYPE_CHECKING:
    from jaxrl.objectives.display.shown import Inspection, Kind, Mask


def render(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(values)


def write_inspection(inspection: "Inspection", name: str) -> None:
    publish_text(_file_named(name, "inspect.html"), render("inspection.html", it=inspection))


def write_comparison(comparison: Comparison, name: str) -> None:
    path = _file_named(name, "compare.html")
    charts: dict[str, list[Chart]] = {"held_out": [], "training": [], "about_the_run": []}
    for metric in comparison.metrics:
        if chart := comparison.chart(metric):
            results = "training" if metric.split == "train" else "held_out"
            charts["about_the_run" if metric.is_about_the_run else results].append(chart)
    publish_text(path, render("comparison.html", it=comparison, **charts))


def _file_named(name: str, example: str) -> epath.Path:
    if (path := locate(name)).is_dir():
        raise UserError(f"--html: {path} is a folder. Name a file, such as {example}.")
    return path


def _meaning(kind: "Kind") -> str:
    from jaxrl.objectives.display.shown import MEANINGS

    return MEANINGS[kind]


def _strokes(mask: "Mask") -> dict[str, str]:
    """For each kind of query, an SVG path with a stroke for each run of keys that a query sees."""
    from jaxrl.objectives.display.shown import HIDDEN, MEANINGS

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
_ENVIRONMENT.filters |= {"figure": figure, "stroke": stroke, "meaning": _meaning}
_ENVIRONMENT.globals |= {"version": __version__}
