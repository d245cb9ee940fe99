"""Hugging Face datasets, by name or from `save_to_disk`, when the `datasets` package is installed."""

import os
from collections.abc import Iterable
from typing import Any

from jaxrl.data.sources.base import NumberedRows, Source
from jaxrl.data.sources.config import SourceConfig
from jaxrl.data.sources.outages import raise_if_outage
from jaxrl.data.sources.readers.floats import with_short_floats
from jaxrl.data.sources.splits import choose_split
from jaxrl.errors import RunError, UserError
from jaxrl.storage import locate, reading


def hub_source(config: SourceConfig, role: str) -> Source:
    """Opens a split of `hf:NAME`, or of a folder that `save_to_disk` wrote. `role` is `train` or `eval`."""
    try:
        import datasets
    except ImportError as error:
        raise UserError(f"data.{role}: {config.path} needs the datasets package. Install it.") from error
    # Before version 4 it would offer to run a dataset's own script.
    if int(datasets.__version__.split(".")[0]) < 4:
        raise UserError(f"data.{role}: {config.path} needs version 4 of the datasets package, or newer. Upgrade it.")
    # Otherwise each load is reported to a download counter.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        with reading(config.path):
            dataset, split = _load(datasets, config, role)
    except (UserError, RunError):
        raise
    except Exception as error:
        if not datasets.config.HF_HUB_OFFLINE:
            raise_if_outage(error, config.path)
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"data.{role}: cannot open {config.path}: {cause}. Check its name, config and split, and your access."
        ) from error

    # Images stay encoded, and are decoded only when a batch needs them. Video and audio never are.
    media = datasets.Image, datasets.Video, datasets.Audio
    for name, feature in dataset.features.items():
        if isinstance(feature, media):
            dataset = dataset.cast_column(name, type(feature)(decode=False))
        elif isinstance(getattr(feature, "feature", None), media):
            dataset = dataset.cast_column(name, datasets.List(type(feature.feature)(decode=False)))
    name = " ".join(filter(None, [config.path, config.config, split]))
    return Source(name, "row", lambda: dataset_rows(dataset), lambda: dataset._fingerprint)


def dataset_rows(rows: Iterable[Any]) -> NumberedRows:
    """The rows of a `datasets.Dataset`, or of any other iterable."""
    schema = getattr(getattr(rows, "features", None), "arrow_schema", ())
    return enumerate(with_short_floats(rows, schema))


def _load(datasets: Any, config: SourceConfig, role: str) -> tuple[Any, str | None]:
    if config.path.startswith("hf:"):
        name = config.path.removeprefix("hf:")
        loaded = datasets.load_dataset(name, config.config, data_dir=config.data_dir, split=config.split)
        if config.split:
            return loaded, config.split
    else:
        loaded = datasets.load_from_disk(os.fspath(locate(config.path)))
    splits = loaded if isinstance(loaded, datasets.DatasetDict) else {}
    if config.split and config.split not in splits:
        raise UserError(f"data.{role}: {config.path} has no split {config.split!r}. It has {list(splits) or 'none'}.")
    if not splits:
        return loaded, None
    split = config.split or choose_split(config.path, role, list(splits))
    return splits[split], split
