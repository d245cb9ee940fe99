"""Settings of the process, made once before a command touches the devices."""

import os

import jax
from etils import epath

from jaxrl.storage import locate
from jaxrl.training.config import Config
from jaxrl.training.hosts import DistributedConfig, join_hosts


def cache_folder(configured: str | None) -> epath.Path:
    return locate(configured or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxrl"))


def start_runtime(config: Config | None = None) -> None:
    """Joins the other hosts, and turns on JAX's compilation cache unless the user has given it a place."""
    join_hosts(config.distributed if config else DistributedConfig())
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        folder = cache_folder(config.train.cache_dir if config else None) / "compiled"
        jax.config.update("jax_compilation_cache_dir", os.fspath(folder))
        # By default a program that compiles in under a second is not kept, and a start needs several of those.
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
