"""Lets runs with the same settings share their jitted programs, since a tiny run spends most of its time tracing."""

import jax

from jaxrl.data.sources.config import SourceKeys
from jaxrl.training.job import Job

_make_programs = Job.programs
_programs = {}


def shared_programs(job, steps=1):
    """Stands in for `Job.programs`. The `Programs` are new, and those that were jitted before are swapped in."""
    programs, config = _make_programs(job, steps), job.config
    # Everything that an objective is built from, except where its records lie.
    data = {key: value for key, value in config.data if key not in SourceKeys.model_fields}
    settings = repr([config.model, config.objective, data, config.train.batch_size, config.train.seed])
    models = job.model, *(each.model for each in programs.auxiliary.values())
    for by_name in (vars(programs), programs.passes.programs):
        for name, program in by_name.items():
            if isinstance(program, jax.stages.Wrapped):
                optimizer = repr([config.optimizer, steps]) if name in ("start_optimizer", "update") else None
                key = name, type(job.objective), settings, models, job.mesh, optimizer
                by_name[name] = _programs.setdefault(key, program)
    return programs
