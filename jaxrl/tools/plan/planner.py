"""Whether a config fits a TPU slice, from the TPU compiler's account of the very programs that training runs."""

from dataclasses import dataclass, replace

from jaxrl.devices.hosts import leader_logger
from jaxrl.devices.slices import parse_slice
from jaxrl.devices.tpu_compiler import collectives, compile_program
from jaxrl.errors import UserError
from jaxrl.models.undivided import sharding_warnings
from jaxrl.tools.plan.advice import advise, leaner_settings
from jaxrl.tools.plan.blueprint import Blueprint
from jaxrl.tools.plan.host_plan import HostPlan, host_warnings, plan_host
from jaxrl.training.config import Config
from jaxrl.training.config_file import load_config

logger = leader_logger(__name__)


@dataclass(frozen=True)
class Plan:
    """Bytes are for one chip."""

    tpu: str
    chips: int
    mesh: dict[str, int]
    microbatch_rows: int
    row_length: int
    remat: str
    parameters: int
    fits: bool
    peak_hbm_bytes: int
    hbm_limit_bytes: int
    hbm_bytes: dict[str, int]
    """The parts of the peak."""
    program_peak_bytes: dict[str, int]
    kv_cache_bytes: int
    """Part of the sampler's temporaries."""
    model_flops_per_step: int
    """For a batch of the longest examples."""
    collectives: dict[str, list[str]]
    host: HostPlan
    warnings: list[str]
    """What will go wrong, apart from the chips' memory."""
    advice: list[str]
    overrides: list[str]
    """What a search changed in the config. The rest of the plan describes the changed config."""


def plan(config: Config, tpu_name: str, *, fit: bool = False) -> Plan:
    """With `fit`, a config that does not fit is changed, in ways that never change the result, until it does."""
    tpu = parse_slice(tpu_name)
    blueprint = Blueprint(config, tpu)
    first = _compile(blueprint)
    if first.fits or not fit:
        return first
    for overrides in leaner_settings(blueprint):
        try:
            candidate = Blueprint(load_config(config, overrides), tpu)
        except UserError:
            continue
        # Compiling takes minutes, and this much is known without it.
        if sum(candidate.resident().values()) + candidate.cache_bytes < first.hbm_limit_bytes:
            logger.info(f"Trying {' '.join(overrides)}")
            if (found := _compile(candidate)).fits:
                return replace(found, overrides=overrides)
    return replace(first, advice=["No microbatch size, rematerialisation or mesh is enough.", *first.advice])


def _compile(blueprint: Blueprint) -> Plan:
    job, tpu, shape, stats = blueprint.job, blueprint.tpu, blueprint.shape, blueprint.batch.stats
    resident, limit = blueprint.resident(), tpu.chip.usable_hbm_bytes
    peaks, texts = {}, []
    for name, lowered, beside in blueprint.lowered():
        logger.info(f"Compiling {name} for {tpu.name}.")
        compiled = compile_program(lowered)
        peaks[name] = compiled.peak_bytes + beside
        texts.append(compiled.text)
    peak = max(*peaks.values(), sum(resident.values()))
    images = job.objective.format.tile_stats(stats.used_slots * shape.tiles // shape.length)
    fits = peak <= limit and None not in texts
    host = plan_host(blueprint)
    return Plan(
        tpu=tpu.name,
        chips=tpu.chips,
        mesh=dict(job.mesh.shape),
        microbatch_rows=shape.rows,
        row_length=shape.length,
        remat=job.model.remat,
        parameters=job.model.parameter_count,
        fits=fits,
        peak_hbm_bytes=peak,
        hbm_limit_bytes=limit,
        hbm_bytes=resident | {"temporaries": peak - sum(resident.values())},
        program_peak_bytes=peaks,
        kv_cache_bytes=blueprint.cache_bytes,
        model_flops_per_step=job.objective.training_flops(stats) + job.objective.training_flops(images),
        collectives=collectives("\n".join(filter(None, texts))),
        host=host,
        warnings=[*sharding_warnings(job.model, job.mesh), *host_warnings(blueprint, host)],
        advice=[] if fits else list(advise(blueprint, peaks)),
        overrides=[],
    )
