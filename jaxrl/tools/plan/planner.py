"""Whether a config fits a TPU slice, from the TPU compiler's account of the very programs that training runs."""

from dataclasses import dataclass, replace

from jaxrl.data.store.dataset import Dataset
from jaxrl.devices.hosts import leader_logger
from jaxrl.devices.slices import Slice, parse_slice, slices_of
from jaxrl.devices.tpu_compiler import collectives, compile_program, leave_the_chips_alone
from jaxrl.errors import UserError
from jaxrl.models.mesh_checks import sharding_warnings
from jaxrl.tools.plan.advice import advise, leaner_settings
from jaxrl.tools.plan.blueprint import Blueprint
from jaxrl.tools.plan.data_plan import DataPlan, data_for_sizing, plan_data, with_the_tower_for_its_data
from jaxrl.tools.plan.host_plan import HostPlan, host_warnings, plan_host
from jaxrl.training.config import Config

logger = leader_logger(__name__)

_ROOMY = 0.05
"""The share of a chip's memory below which splitting the weights further is no remedy."""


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
    data: DataPlan | None = None


def plan(config: Config, tpu_name: str, *, fit: bool = False) -> Plan:
    """Compiles the run for a slice such as `v5e-16`, and reports what it needs.

    With `fit`, a config that does not fit gets overrides that keep its result, until it does. For a generation with
    no size, such as `v5e`, that is tried on each slice in turn.
    """
    # First, since even a message would start JAX, to ask which host this is.
    leave_the_chips_alone()
    config = with_the_tower_for_its_data(config)
    datasets = data_for_sizing(config)
    if slices := slices_of(tpu_name):
        blueprint, found = _on_the_smallest(config, slices, datasets)
    else:
        blueprint = Blueprint(config, parse_slice(tpu_name), datasets)
        found = _compile(blueprint)
        if fit and not found.fits:
            advice = ["No microbatch size, rematerialisation or mesh is enough.", *found.advice]
            blueprint, found = _leaner(blueprint) or (blueprint, replace(found, advice=advice))
    data, warnings = plan_data(blueprint)
    return replace(found, data=data, warnings=found.warnings + warnings)


def _on_the_smallest(config: Config, slices: list[Slice], datasets: list[Dataset]) -> tuple[Blueprint, Plan]:
    """If none fits, the plan is that of the first slice on which the weights are no longer the trouble."""
    refusal = UserError(f"No {slices[0].chip.generation} slice holds this run. Plan one by its size, for advice.")
    for tpu in slices:
        try:
            blueprint = Blueprint(config, tpu, datasets)
        except UserError as error:
            # The config's mesh may suit only larger slices. Any other mistake shows on each.
            refusal = error
            continue
        is_roomy = sum(blueprint.resident().values()) < _ROOMY * tpu.chip.usable_hbm_bytes
        found = _compile(blueprint) if _may_fit(blueprint) or is_roomy else None
        if found and found.fits:
            return blueprint, found
        if leaner := _leaner(blueprint):
            return leaner
        if found and is_roomy:
            return blueprint, replace(found, advice=["A larger slice would free little more.", *found.advice])
    raise refusal


def _leaner(blueprint: Blueprint) -> tuple[Blueprint, Plan] | None:
    for overrides in leaner_settings(blueprint):
        try:
            candidate = blueprint.with_overrides(overrides)
        except UserError:
            continue
        if _may_fit(candidate):
            logger.info(f"Trying {' '.join(overrides)}")
            if (found := _compile(candidate)).fits:
                return candidate, replace(found, overrides=overrides)
    return None


def _may_fit(blueprint: Blueprint) -> bool:
    """Compiling takes minutes, and this much is known without it."""
    return sum(blueprint.resident().values()) + blueprint.cache_bytes < blueprint.tpu.chip.usable_hbm_bytes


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
