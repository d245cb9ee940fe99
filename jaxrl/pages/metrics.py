"""How metrics are named, ordered and written."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

TIME_PARTS = {"sampling_time": "sampling", "reward_time": "rewards", "update_time": "update"}
"""The parts of a step that samples."""

_FIRST = (
    *("reward", "loss", "rewards/accuracies", "rewards/margins", "rewards/chosen", "rewards/rejected", "bleu"),
    *("rougeL", "perplexity", "mean_token_accuracy", "completions/mean_length", "reward_std", "kl", "entropy"),
)
_ABOUT_THE_RUN = (
    *("learning_rate", "grad_norm", "step_time", *TIME_PARTS, "tokens_per_second"),
    *("model_flops_per_second", "mfu", "padding_fraction", "skipped_steps"),
)


class Metric(NamedTuple):
    key: str
    """As in the log, such as `eval/news/loss`."""
    name: str
    """What is measured, such as `loss`."""
    split: str
    """On what: `train`, `eval` or `eval/NAME`."""

    @property
    def is_about_the_run(self) -> bool:
        return self.name in _ABOUT_THE_RUN


def in_order(keys: Iterable[str], eval_sets: Sequence[str]) -> list[Metric]:
    """The main results first, then the other results as they were logged, then the optimiser and the speed."""
    splits = [*(f"eval/{name}" for name in eval_sets), "eval"]
    metrics = []
    for key in dict.fromkeys(keys):
        split = next((split for split in splits if key.startswith(f"{split}/")), None)
        metrics.append(Metric(key, key.removeprefix(f"{split}/"), split) if split else Metric(key, key, "train"))
    names = dict.fromkeys([*_FIRST, *(x.name for x in metrics if not x.is_about_the_run), *_ABOUT_THE_RUN])
    ranks = {name: rank for rank, name in enumerate(names)}
    return sorted(metrics, key=lambda metric: (ranks[metric.name], metric.split != "train"))


def figure(value: float) -> str:
    """Four digits, or all of a whole number's below a million.

    >>> [figure(x) for x in (3.14159, 12345.6, 5e8, 2e10, -1e-7)]
    ['3.142', '12,346', '5e8', '2e10', '-1e-7']
    """
    if not math.isfinite(value):
        return "not finite"
    if 1e3 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return re.sub(r"e\+?(-?)0?", r"e\1", f"{value + 0.0:.4g}")
