"""The compiled programs of a run, and the arrays that they pass from step to step."""

from jaxrl.training.step.programs import Programs
from jaxrl.training.step.state import Accumulator, FrozenParams, State, StepResult

__all__ = ["Accumulator", "FrozenParams", "Programs", "State", "StepResult"]
