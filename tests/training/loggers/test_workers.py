"""What check.sh asks of a run that logs from TPU workers."""

import pytest

from jaxrl import UserError
from tpu.lib.loggers import check_logger_variables


@pytest.mark.parametrize(
    ("service", "too_little", "enough", "remedy"),
    [
        ("wandb", "HF_TOKEN", "WANDB_API_KEY", "--secret WANDB_API_KEY"),
        ("trackio", "TRACKIO_SPACE_ID", "TRACKIO_SPACE_ID HF_TOKEN", "--hf-token"),
        ("mlflow", "", "A MLFLOW_TRACKING_URI", "--secret MLFLOW_TRACKING_URI"),
    ],
)
def test_a_logger_needs_its_key_or_address(configure, monkeypatch, service, too_little, enough, remedy):
    config = configure(f"train.report_to={service}")
    monkeypatch.setenv("JAXRL_SENT_VARIABLES", enough)
    check_logger_variables(config)
    monkeypatch.setenv("JAXRL_SENT_VARIABLES", too_little)
    with pytest.raises(UserError, match=remedy):
        check_logger_variables(config)
