"""Scoring one host's share of the groups: by some rewards as each group ends, and by the others at the end."""

import functools
from collections.abc import Callable
from concurrent.futures import Future

from jaxrl.objectives.feed import TrainerState
from jaxrl.objectives.grpo.rewards.scoring import Notes, RewardColumns, Rewards
from jaxrl.objectives.grpo.threads import DaemonPool

CALLS_AT_ONCE = 32
"""Of each reward, on each host."""

GroupInputs = Callable[[], tuple[RewardColumns, list[str]]]
"""Gives a group's columns, and for each completion where its prompt came from."""
_Scores = tuple[list[list[float | None]], Notes]


class Share:
    """Takes groups in any order, and gives their rewards in the order of their indices. It must be closed."""

    def __init__(self, rewards: Rewards, state: TrainerState) -> None:
        self._rewards, self.state = rewards, state
        self._pools = {name: DaemonPool(CALLS_AT_ONCE) for name in rewards.by_group}
        self._inputs: dict[int, GroupInputs] = {}
        self._started: dict[tuple[str, int], Future[_Scores]] = {}

    def add(self, index: int, inputs: GroupInputs) -> None:
        """Starts the rewards that take single groups. It does not block, since `inputs` too is called later."""
        self._inputs[index] = functools.cache(inputs)
        for name, pool in self._pools.items():
            self._started[name, index] = pool.submit(functools.partial(self._score_group, name, index))

    def finish(self) -> tuple[RewardColumns, list[list[float | None]], Notes]:
        """The columns of all groups, each function's rewards, and what the functions logged."""
        indices = sorted(self._inputs)
        groups = [self._inputs[index]() for index in indices]
        columns = {name: [value for own, _ in groups for value in own[name]] for name in groups[0][0]}
        places = [place for _, own in groups for place in own]
        others = [name for name in self._rewards.functions if name not in self._pools]
        values, notes = self._rewards(columns, places, self.state, others)
        rewards = dict(zip(others, values, strict=True))
        for name in self._pools:
            rewards[name] = []
            for index in indices:
                (scores,), own = self._started[name, index].result()
                notes.metrics += own.metrics
                for column, texts in own.extra.items():
                    whole = notes.extra.setdefault(column, [])
                    whole += [None] * (len(places) - len(whole))
                    for row, text in enumerate(texts[: len(scores)], len(rewards[name])):
                        whole[row] = text
                rewards[name] += scores
        return columns, [rewards[name] for name in self._rewards.functions], notes

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    def _score_group(self, name: str, index: int) -> _Scores:
        return self._rewards(*self._inputs[index](), self.state, [name], lambda: self._pools[name].is_open)
