"""TRL's trainers, set up as a config of ours describes, and what their steps are compared with."""

import numpy as np

from jaxrl.objectives.sampling.sampler import GroupSampler
from tests import tiny


def trl_trainer(kind, config, rows, trainer_arguments=None, **settings):
    import datasets
    import trl

    optimizer = config.optimizer
    defaults = {
        "output_dir": f"{config.output_dir}-trl",
        "model_init_kwargs": {"dtype": "float32"},
        "max_steps": config.train.steps,
        "per_device_train_batch_size": config.train.batch_size,
        "train_sampling_strategy": "sequential",
        "learning_rate": optimizer.learning_rate,
        "lr_scheduler_type": optimizer.schedule,
        "warmup_steps": optimizer.warmup_steps,
        "weight_decay": optimizer.weight_decay,
        "activation_checkpointing": False,
        "bf16": False,
        "use_cpu": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    return getattr(trl, f"{kind}Trainer")(
        config.model.name,
        args=getattr(trl, f"{kind}Config")(**defaults | settings),
        train_dataset=datasets.Dataset.from_list(rows),
        **trainer_arguments or {},
    )


def record_completions(monkeypatch):
    """A list that gets the token ids of each rollout's completions, for TRL to train on."""
    drawn, draw = [], GroupSampler.draw

    def remember(*arguments, **keywords):
        completions = draw(*arguments, **keywords)
        tokens, lengths = np.concatenate(completions.tokens), completions.lengths.ravel()
        drawn.append([row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)])
        return completions

    monkeypatch.setattr(GroupSampler, "draw", remember)
    return drawn


def assert_same_training(run, trainer, skipped=()):
    """The run's metrics, less the `skipped`, and its weights are those of the trainer."""
    ours, theirs = tiny.read_metrics(run), trainer.state.log_history[:-1]
    for key in sorted(theirs[0].keys() - skipped):
        actual, expected = (np.array([line[key] for line in log]) for log in (ours, theirs))
        print(f"{key} differs by {np.abs(actual - expected).max():.1e}.")
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, err_msg=key)
    for name, weight in tiny.read_weights(run / "model").items():
        np.testing.assert_allclose(weight, trainer.model.state_dict()[name], atol=1e-4, err_msg=name)
