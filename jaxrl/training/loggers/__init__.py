"""Sends a run's config, metrics and completions to the services that `train.report_to` names.

The run only appends to a spool file. Each client reads it in a process of its own, so that none can stall a step,
take a signal, ask for a login or hold up the exit.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrl.training.loggers.callback import Loggers, check_loggers

__all__ = ["Loggers", "check_loggers"]


def __getattr__(name: str) -> Any:
    """Loads the run's side on first use, since the clients' processes import this package and must not load jax."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from jaxrl.training.loggers import callback

    return getattr(callback, name)
