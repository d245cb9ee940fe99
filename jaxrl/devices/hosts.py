"""Several hosts as one run: sharing results and failures, so that all stay of one mind.

Hosts talk through JAX's coordinator and not through the devices, which may be busy for minutes.
"""

import itertools
import json
import logging
import os
import sys
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

import jax
from jax._src.distributed import global_state

from jaxrl.errors import RunError, Stopped, TransientError, UserError
from jaxrl.interrupts import in_background

T = TypeVar("T")

_EXCHANGES = itertools.count()
# A host may wait for another's slow reward. One that has died is noticed by its heartbeat.
_A_WEEK_IN_MS = 7 * 24 * 3600 * 1000
# The first that fits an error is what the other hosts raise.
_KINDS: list[type[BaseException]] = [Stopped, TransientError, UserError, RunError]
_SHARED = "is_known_to_all_hosts"


def coordinator() -> Any:
    """The client of the key-value store that process 0 serves. JAX has no public name for it."""
    return global_state.client


def is_leader() -> bool:
    """The leader alone logs and writes the run folder, checkpoints aside."""
    return jax.process_index() == 0


def leader_logger(name: str) -> logging.Logger:
    logger = logging.getLogger(name)
    logger.addFilter(lambda _: is_leader())
    return logger


def from_every_host(compute: Callable[[], T]) -> list[T]:
    """Each host's result, which must be plain JSON. If one host raises, all of them do."""
    if jax.process_count() == 1:
        return [compute()]
    try:
        value = compute()
    except BaseException as error:
        share_failure(error)
        raise
    outcomes = _exchange({"value": value})
    if failures := [(host, outcome) for host, outcome in enumerate(outcomes) if "kind" in outcome]:
        host, outcome = failures[0]
        failure = _KINDS[outcome["kind"]](f"On host {host}: {outcome['message']}")
        setattr(failure, _SHARED, True)
        raise failure
    return [outcome["value"] for outcome in outcomes]


def share_failure(error: BaseException) -> None:
    """Makes the other hosts raise too, at their next `from_every_host`, unless they have heard of `error` already."""
    if jax.process_count() == 1 or getattr(error, _SHARED, False):
        return
    setattr(error, _SHARED, True)
    known = error if isinstance(error, tuple(_KINDS)) else RunError(repr(error))
    kind = next(number for number, kind in enumerate(_KINDS) if isinstance(known, kind))
    _exchange({"kind": kind, "message": str(known)})


def _exchange(outcome: dict[str, Any]) -> list[dict[str, Any]]:
    client, number = coordinator(), next(_EXCHANGES)
    client.key_value_set(f"jaxrl/exchange/{number}/{jax.process_index()}", json.dumps(outcome))
    # One name for all, since the coordinator remembers each name for ever.
    client.wait_at_barrier("jaxrl/exchange", _A_WEEK_IN_MS)
    entries = dict(client.key_value_dir_get(f"jaxrl/exchange/{number}/"))
    if is_leader() and number:
        client.key_value_delete(f"jaxrl/exchange/{number - 1}/")
    return [json.loads(entries[f"jaxrl/exchange/{number}/{host}"]) for host in range(jax.process_count())]


def from_leader(compute: Callable[[], T]) -> T:
    """Runs `compute` on the leader alone, and gives every host its result or its error."""
    return from_every_host(lambda: compute() if is_leader() else None)[0]  # type: ignore[return-value]


def run_on_all_hosts(compute: Callable[[], T]) -> T:
    """This host's own result, of any type. If one host raises, all of them do."""
    results: list[T] = []
    from_every_host(lambda: results.append(compute()))
    return results[0]


def require_agreement(facts: Callable[[], dict[str, Any]]) -> None:
    """Hosts that differ in config, data or weights would deadlock in a collective, or train on different things."""
    if jax.process_count() == 1:
        return
    leader, *others = from_every_host(facts)
    for host, other in enumerate(others, 1):
        if differing := [key for key in leader | other if leader.get(key) != other.get(key)]:
            raise UserError(f"Hosts 0 and {host} differ in {', '.join(differing)}. Give all the same config and files.")


def exit_at_once(status: int) -> NoReturn:
    """Ends the process without waiting for its threads or its devices."""
    # The other hosts abort if the coordinator vanishes, so they get a moment to leave together.
    wait([in_background(jax.distributed.shutdown)], timeout=3)
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(status)
