"""Sends a run's config, metrics and completions to the services that `train.report_to` names."""

from jaxrl.runs.folder import RunFolder
from jaxrl.training.callbacks.base import BuiltIn
from jaxrl.training.config import Config

__all__ = ["Loggers", "check_loggers"]


def check_loggers(config: Config) -> None:
    """Refuses a logger whose client is not installed."""


class Loggers(BuiltIn):
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
