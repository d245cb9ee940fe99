"""Scoring held-out data, during a run or on its own."""

from jaxrl.training.evaluation.scoring import Evaluation, score_dataset
from jaxrl.training.evaluation.standalone import evaluate

__all__ = ["Evaluation", "evaluate", "score_dataset"]
