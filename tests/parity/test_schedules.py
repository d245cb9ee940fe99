"""The learning rate at every step is that of transformers' `Trainer`."""

import numpy as np
import pytest

from jaxrl.training.optimizer import OptimizerConfig, make_schedule

pytestmark = pytest.mark.parity

PEAK = 0.5


@pytest.mark.parametrize("steps", [37, 100])
@pytest.mark.parametrize(
    ("ours", "name", "options"),
    [
        ({"schedule": "constant"}, "constant_with_warmup", {}),
        ({"schedule": "linear", "min_lr_ratio": 0.1}, "polynomial", {"lr_end": 0.1 * PEAK}),
        ({"schedule": "cosine", "min_lr_ratio": 0.1}, "cosine_with_min_lr", {"min_lr_rate": 0.1}),
        (
            {"schedule": "warmup_stable_decay", "min_lr_ratio": 0.1, "decay_steps": 9},
            "warmup_stable_decay",
            {"min_lr_ratio": 0.1, "num_decay_steps": 9},
        ),
    ],
)
def test_schedules(ours, name, options, steps, tmp_path):
    import torch
    import transformers

    warmup = transformers.TrainingArguments(tmp_path, warmup_steps=0.07, use_cpu=True).get_warmup_steps(steps)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=PEAK)
    (factor,) = transformers.get_scheduler(name, optimizer, warmup, steps, options).lr_lambdas
    schedule = make_schedule(OptimizerConfig(warmup_ratio=0.07, **ours), PEAK, steps)
    np.testing.assert_allclose(schedule(np.arange(steps)), [PEAK * factor(step) for step in range(steps)], atol=1e-6)
