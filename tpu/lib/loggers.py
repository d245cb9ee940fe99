"""Checks that the workers get what each logger needs to send the log off their disks."""

import os

from jaxrl.errors import UserError
from jaxrl.training.config import Config

# For each logger, the sets of variables of which one is enough, and the remedy.
_NEEDS = {
    "wandb": (
        [{"WANDB_API_KEY"}, {"WANDB_IDENTITY_TOKEN_FILE"}, {"NETRC"}, {"WANDB_MODE"}],
        "has no key on the workers. Add --secret WANDB_API_KEY",
    ),
    "trackio": (
        [{"TRACKIO_SPACE_ID", "HF_TOKEN"}, {"TRACKIO_SERVER_URL"}, {"TRACKIO_DIR"}],
        "needs a Space or a server, since a TPU's disks are lost with it. "
        "Add --env TRACKIO_SPACE_ID=USER/SPACE and --hf-token, or --secret TRACKIO_SERVER_URL",
    ),
    "mlflow": (
        [{"MLFLOW_TRACKING_URI"}],
        "needs a server, since a TPU's disks are lost with it. Add --secret MLFLOW_TRACKING_URI",
    ),
}


def check_logger_variables(config: Config) -> None:
    """Refuses a logger whose key or address is not among the variables that check.sh was told to send."""
    sent = set(os.environ.get("JAXRL_SENT_VARIABLES", "").split())
    for service in config.train.report_to:
        choices, remedy = _NEEDS[service]
        if not any(names <= sent for names in choices):
            raise UserError(f"train.report_to: {service} {remedy}.")
