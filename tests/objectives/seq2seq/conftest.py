import pytest

from jaxrl.training.config_file import load_config
from tests import tiny_seq2seq as tiny


@pytest.fixture
def configure(tmp_path, model_of):
    return lambda *overrides, family="t5": load_config(tiny.settings(tmp_path, model_of(family), family), overrides)
