"""Reward functions with TRL's signature: calling them, and checking what they return."""

import copy
import functools
import itertools
import logging
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any

import numpy as np

from jaxrl.data.records.record import Record
from jaxrl.errors import UserError, suggest
from jaxrl.inference.reward_model import RewardModel
from jaxrl.objectives.feed import TrainerState
from jaxrl.objectives.grpo.calling import FAILURES, Call
from jaxrl.objectives.grpo.config import TRAINER_ARGUMENTS, GRPOConfig, RewardConfig
from jaxrl.objectives.grpo.rewards import built_in
from jaxrl.objectives.grpo.rewards.loading import keywords_of, load_reward
from jaxrl.objectives.grpo.rewards.models import model_named_by
from jaxrl.objectives.grpo.turns.config import ENVIRONMENTS
from jaxrl.objectives.rollout import TIME_METRICS
from jaxrl.objectives.setup import Reward, RewardFunction
from jaxrl.user_code import Unavailable, accepted_by, describe, is_mistake

logger = logging.getLogger(__name__)

RewardColumns = dict[str, list[Any]]
"""Keyword arguments with one value for each completion."""

FIRST_WAIT_SECONDS = 2.0
_LONGEST_WAIT_SECONDS = 120.0
_RUN_METRICS = ("step", "epoch", "loss", "grad_norm", "learning_rate", "step_time", "num_tokens")
_OWN_METRICS = (*_RUN_METRICS, "reward", "entropy", "kl")


class Notes:
    """What reward functions log through TRL's `log_metric` and `log_extra`."""

    def __init__(self) -> None:
        self.metrics: list[tuple[str, float]] = []
        self.extra: dict[str, list[str | None]] = {}

    def log_metric(self, name: str, value: float) -> None:
        if name in _OWN_METRICS:
            raise ValueError(f"the trainer logs {name} itself: choose another name")
        self.metrics.append((f"extra/{name}" if name in TIME_METRICS else str(name), float(value)))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.extra["extra/step" if column == "step" else str(column)] = [str(value) for value in values]


class Rewards:
    def __init__(
        self,
        config: GRPOConfig,
        functions: Sequence[Reward] | None,
        of_environments: Sequence[tuple[str, RewardFunction]] = (),
        models: Mapping[str, RewardModel] | None = None,
    ) -> None:
        """`functions` take the place of the config's. Those `of_environments` follow, each with a weight of 1.

        `models` has each reward model that either names, by that name.
        """
        configs = () if functions else config.rewards
        self._retries, self._timeout = config.reward_retries, config.reward_timeout
        named = [_named(reward, config, models or {}) for reward in functions or configs]
        weighted = len(named)
        rewards: dict[str, RewardFunction | RewardModel] = {}
        for number, (name, reward) in enumerate([*named, *of_environments], 1):
            while name in rewards:
                name += f"_{number}"
            rewards[name] = reward
        self.names = list(rewards)
        """Of the functions and the models, in the order of their weights."""
        self.functions = {name: each for name, each in rewards.items() if not isinstance(each, RewardModel)}
        self.models = {name: each for name, each in rewards.items() if isinstance(each, RewardModel)}
        needs_weights = weighted or config.reward_weights or not of_environments
        weights = config.weights_of(self.names[:weighted]) if needs_weights else ()
        self.weights = np.array([*weights, *[1.0] * len(of_environments)])
        self._options = {option for reward in configs for option in reward.options or ()}
        is_users = [True] * len(functions or ()) + [bool(reward.user_code) for reward in configs]
        is_users += [True] * len(of_environments)
        # The other built-ins take no time, and only on the main thread can an endless `regex` be broken into.
        self.by_group = [
            name
            for (name, reward), own in zip(rewards.items(), is_users, strict=True)
            if isinstance(reward, built_in.Match) or (own and config.concurrent_rewards and name in self.functions)
        ]
        """The functions that are called on single groups, in the background."""

    @property
    def may_log_metrics(self) -> bool:
        """Whether a function of the user's takes `log_metric`."""
        own = [function for function in self.functions.values() if not isinstance(function, built_in.Match)]
        return any(accepted_by(function, {"log_metric": None}) for function in own)

    @property
    def built_in_metrics(self) -> frozenset[str]:
        """The names that the built-in rewards log."""
        matches = [function for function in self.functions.values() if isinstance(function, built_in.Match)]
        return frozenset(name for match in matches for name in match.metrics)

    def check(self, record: Record) -> None:
        """Refuses or drops a record that a built-in reward or a model could not score."""
        for model in self.models.values():
            model.check(record)
        for function in self.functions.values():
            if isinstance(function, built_in.Match):
                function.check(record)

    def check_columns(self, columns: Collection[str]) -> None:
        """Refuses a function that needs an argument which nothing gives, or whose option a column would replace."""
        given = [*TRAINER_ARGUMENTS, *columns]
        for name, function in self.functions.items():
            bound = function.keywords if isinstance(function, functools.partial) else {}
            if clash := next((option for option in bound if option in self._options and option in columns), None):
                raise UserError(
                    f"The reward {name} has an option {clash}, and the data has that column. Rename either."
                )
            # A decorator may supply arguments of the function that it wraps.
            for parameter in keywords_of(function, follow_wrapped=False):
                if parameter.default is parameter.empty and parameter.name not in given:
                    raise UserError(
                        f"The reward {name} needs {parameter.name}, which is neither a column of the data nor one of "
                        f"its options. {suggest(parameter.name, given)}"
                    )

    def __call__(
        self,
        columns: RewardColumns,
        places: list[str],
        state: TrainerState,
        names: Sequence[str] | None = None,
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> tuple[list[list[float | None]], Notes]:
        """The rewards of the functions with these `names`, or of all, and what they logged.

        `places` says where each prompt came from. A failed call is made again only while the result `is_wanted`.
        """

        def start(name: str, rows: slice = slice(None)) -> tuple[Call, Notes]:
            # A copy, since a function may edit its arguments, and the records serve again next epoch.
            arguments = {
                key: values[rows] if key == ENVIRONMENTS else copy.deepcopy(values[rows])
                for key, values in columns.items()
            }
            own = Notes()
            extras = {"trainer_state": state, "log_metric": own.log_metric, "log_extra": own.log_extra}
            return Call(self.functions[name], arguments | extras, self._timeout), own

        # All are started before any is awaited, so that asynchronous ones overlap.
        running = {name: start(name) for name in (self.functions if names is None else names)}
        rewards, notes = [], Notes()
        for name, (call, own) in running.items():
            for retry in itertools.count():
                try:
                    values = call.result()
                    break
                except FAILURES as error:
                    if not is_wanted():
                        raise
                    if retry == self._retries:
                        raise _failure(name, error, functools.partial(start, name), places) from error
                    seconds = min(FIRST_WAIT_SECONDS * 4 ** min(retry, 10), _LONGEST_WAIT_SECONDS)
                    logger.warning(f"The reward {name} raised {describe(error)}. Trying again in {seconds:g} s.")
                time.sleep(seconds)
                if not is_wanted():
                    raise CancelledError
                call, own = start(name)
            rewards.append(_checked(name, values, places))
            notes.metrics += own.metrics
            notes.extra |= own.extra
        return rewards, notes


def _failure(
    name: str, error: BaseException, start: Callable[[slice], tuple[Call, Notes]], places: list[str]
) -> UserError:
    """The error for a reward whose last try failed. A mistake is traced to the first group that shows it alone."""
    problem = f"The reward {name} raised {describe(error)}"
    if not is_mistake(error):
        return Unavailable(
            f"{problem} on {_batch_of(places)}. Check what it depends on, "
            "or raise objective.reward_retries or objective.reward_timeout."
        )
    for place, members in itertools.groupby(range(len(places)), places.__getitem__):
        rows = list(members)
        try:
            start(slice(rows[0], rows[-1] + 1))[0].result()
        except FAILURES:
            return UserError(f"{problem} on {place}. Mend it.")
    return UserError(f"{problem} on {_batch_of(places)}. Mend it.")


def _batch_of(places: list[str]) -> str:
    return f"the batch that starts with {places[0]}"


def _checked(name: str, values: Any, places: list[str]) -> list[float | None]:
    try:
        count = -1 if isinstance(values, str | dict) else len(values)
    except TypeError:
        count = -1
    if count != len(places):
        found = f"{count} values" if count >= 0 else f"{values!r:.60}"
        raise UserError(
            f"The reward {name} returned {found} for the {len(places)} completions of {_batch_of(places)}. "
            "Return a list with one value for each."
        )
    for value, place in zip(values, places, strict=True):
        if value is not None and not _is_finite_number(value):
            raise UserError(
                f"The reward {name} returned {value!r:.60} on {place}. "
                "Return a finite number, or None where the reward does not apply."
            )
    return [None if value is None else float(value) for value in values]


def _is_finite_number(value: Any) -> bool:
    try:
        # Advantages are computed in float32, from squares.
        return not isinstance(value, str | bytes) and math.isfinite(value) and abs(float(value)) < 1e18
    except (TypeError, ValueError, OverflowError):
        return False


def _named(
    reward: RewardConfig | Reward, config: GRPOConfig, models: Mapping[str, RewardModel]
) -> tuple[str, RewardFunction | RewardModel]:
    """A reward of the config or of `reward_funcs`, with its name in the metrics, as TRL has it."""
    if path := model_named_by(reward.name if isinstance(reward, RewardConfig) else reward):
        return path.rstrip("/").rpartition("/")[2], models[path]
    if isinstance(reward, RewardConfig):
        return reward.name.rpartition(":")[2], load_reward(reward, config)
    if not callable(reward):
        raise UserError(
            f"The reward {reward!r:.60} is not a function. Give functions with TRL's signature, or reward models as "
            "OWNER/NAME or ./FOLDER."
        )
    function = reward.func if isinstance(reward, functools.partial) else reward
    return getattr(function, "__name__", type(function).__name__), reward
