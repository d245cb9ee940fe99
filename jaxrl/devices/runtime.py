"""JAX's runtime: starting it, its cache of compiled programs, and running out of memory."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from etils import epath
from jax._src import compilation_cache

from jaxrl.devices.joining import DistributedConfig, join_hosts
from jaxrl.errors import RunError, UserError
from jaxrl.storage import cache_folder, reading


def start_runtime(distributed: DistributedConfig | None = None, cache_dir: str | None = None) -> None:
    """Joins the other hosts, and turns on JAX's compilation cache unless the user has given it a place."""
    join_hosts(distributed or DistributedConfig())
    _replace_damaged_programs()
    if not _compiled_folder():
        # With no `jax_compilation_cache_max_size`: under it, one entry that lacks its time stamp, as after a kill or
        # from a run without it, makes every later write fail.
        _keep_compiled_in(os.fspath(cache_folder(cache_dir) / "compiled"))
        # By default a program that compiles in under a second is not kept, and a start needs several of those.
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@contextmanager
def compiling_into(cache: epath.Path) -> Iterator[None]:
    """Keeps compiled programs in `cache` for the while, unless the user has given them a place."""
    before = _compiled_folder()
    if before == os.fspath(cache_folder(None) / "compiled"):
        _keep_compiled_in(os.fspath(cache / "compiled"))
    try:
        yield
    finally:
        _keep_compiled_in(before)


@contextmanager
def explained_if_out_of_memory() -> Iterator[None]:
    """Turns a device's lack of memory into a `RunError` that names the settings to change."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise RunError(
            f"{str(error).splitlines()[0]}\nLower train.microbatch_size or data.max_length, or set train.remat=full. "
            "For a TPU, `jaxrl plan CONFIG --tpu NAME --fit` finds settings that fit."
        ) from error


def _compiled_folder() -> str:
    return jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]


def _keep_compiled_in(folder: str) -> None:
    if folder != _compiled_folder():
        jax.config.update("jax_compilation_cache_dir", folder)
        compilation_cache.reset_cache()


@functools.cache
def _replace_damaged_programs() -> None:
    """JAX writes its cache in place, so a kill leaves half a file, which it warns of at each start and never mends."""
    read = compilation_cache.get_executable_and_time

    def read_or_remove(cache_key: str, *arguments: Any, **options: Any) -> Any:
        try:
            with reading():
                return read(cache_key, *arguments, **options)
        except (OSError, RunError, UserError):
            raise
        except Exception:
            epath.Path(_compiled_folder(), f"{cache_key}-cache").unlink(missing_ok=True)
            return None, None

    compilation_cache.get_executable_and_time = read_or_remove
