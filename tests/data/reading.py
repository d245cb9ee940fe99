"""Reading data as a run does, with the tiny tokenizer and no weights."""

from datetime import datetime

import jax

from jaxrl.data.sources import open_sources
from jaxrl.data.sources.base import BadRow
from jaxrl.data.sources.config import SourceConfig
from jaxrl.training.config_file import load_config
from jaxrl.training.job import Job


def rows_of(path, role="train", **keys):
    """Each row's number, with its fields or with the message about it."""
    sources = open_sources(SourceConfig(path=path, **keys), role)
    return [(row.number, row.message if isinstance(row, BadRow) else row.fields) for x in sources for row in x]


def fields_of(path, role="train", **keys):
    return [fields for _, fields in rows_of(path, role, **keys)]


class Reader:
    def __init__(self, model_dir):
        self.model_dir = model_dir

    def __call__(self, train, objective="dpo", *, model=None, run=None, now=None, splits=("train", "eval"), **data):
        """The training data; `self.eval` is then the held-out data. `train` is a source, or a tuple of rows."""
        rows = train if isinstance(train, tuple) else None
        settings = {
            "model": {"name": self.model_dir} | (model or {}),
            "objective": {"name": objective} if isinstance(objective, str) else objective,
            "data": ({} if objective == "seq2seq" else {"max_length": 400}) | data | ({} if rows else {"train": train}),
            "train": run,
            "mesh": {"fsdp": 1},
        }
        self.job = Job(load_config(settings), jax.devices(), now=now or datetime(2026, 1, 2))
        datasets = self.job.read(*splits, train_data=rows)
        self.eval = datasets.get("eval")
        return datasets.get("train")

    def texts(self, dataset):
        """Each example's prompt and answers, decoded."""
        decode = self.job.pretrained.tokenizer.decode
        return [[decode(ids.tolist()) for ids in (x.prompt, *x.answers)] for x in dataset.examples]
