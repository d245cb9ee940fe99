"""Weights & Biases."""

import os
from collections.abc import Sequence
from typing import Any

from jaxrl.errors import UserError
from jaxrl.training.loggers.clients.base import PHASES, Client, Outcome, RemoteRun, as_table, tables_may_fail
from jaxrl.training.loggers.spool import Entry, Phase, step_key

_EXIT_CODES = {"finished": 0, "failed": 1, "stopped": 255}
_AXIS = step_key("train")


class WandbClient(Client):
    """Plots against `train/global_step`, as transformers does.

    W&B drops a row at a step of its own that it already has, and so would drop an evaluation that a resume makes up.
    """

    def __init__(self, remote: RemoteRun, config: dict[str, Any]) -> None:
        os.environ["WANDB_ERROR_REPORTING"] = "false"
        import wandb

        settings = wandb.Settings(
            # The system monitor would load libtpu beside the run, and may ask a cloud's metadata server.
            x_disable_stats=True,
            x_disable_machine_info=True,
            # These would describe this process, and not the run.
            x_disable_meta=True,
            x_save_requirements=False,
            disable_git=True,
            save_code=False,
            console="off",
            quiet=True,
        )
        self._is_online = wandb.setup(settings).settings.mode not in ("offline", "dryrun", "disabled")
        if self._is_online and not wandb.login(prompt=False, verify=False):
            raise UserError("There is no key. Run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline.")
        self._run = wandb.init(id=remote.id, project=remote.project, name=remote.name, resume="allow")
        # A longer run has other settings than it was first sent with.
        self._run.config.update(config, allow_val_change=True)
        self._run.define_metric("*", step_metric=_AXIS)
        for phase in PHASES:
            self._run.define_metric(step_key(phase), hidden=True)
        folder = f"{self._run.settings.mode}, in {self._run.settings.sync_dir}"
        self.where = str(self._run.url) if self._is_online else folder

    def last_steps(self) -> dict[Phase, int] | None:
        if not self._is_online:
            return None
        return {phase: int(self._run.summary.get(step_key(phase), -1)) for phase in PHASES}

    def send(self, entries: Sequence[Entry]) -> None:
        import wandb

        for entry in entries:
            for name, rows in entry.tables.items():
                columns, cells = as_table(rows)
                with tables_may_fail():
                    table = wandb.Table(columns=[*columns], data=cells, allow_mixed_types=True)
                    self._run.log({name: table}, commit=False)
            self._run.log(entry.metrics | {_AXIS: entry.step})

    def finish(self, outcome: Outcome) -> None:
        import wandb

        self._run.finish(_EXIT_CODES[outcome])
        wandb.teardown()
