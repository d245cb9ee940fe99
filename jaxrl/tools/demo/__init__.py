"""A short DPO run that teaches a small model to answer like a pirate.

The questions and answers in `facts.tsv` were written by a language model for this demo. Which answer is
preferred follows from a rule, the pirate's: no person labelled them.
"""

import csv
from dataclasses import dataclass
from importlib import resources
from tempfile import TemporaryDirectory
from typing import Any

from jaxrl.data.records.turns import turn
from jaxrl.inference.generation import generate
from jaxrl.inference.loading import load_for_answers
from jaxrl.training.config_file import load_config
from jaxrl.training.evaluation import evaluate
from jaxrl.training.trainer import train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HELD_OUT, _SHOWN = 12, 3


@dataclass(frozen=True)
class Demo:
    questions: list[str]
    answers_before: list[str]
    answers_after: list[str]
    held_out: int
    accuracy_before: float
    accuracy_after: float


def preference_pairs() -> list[dict[str, Any]]:
    lines = resources.files(__name__).joinpath("facts.tsv").read_text(encoding="utf-8").splitlines()
    return [
        {
            "prompt": [turn("user", question)],
            "chosen": [turn("assistant", _as_a_pirate(answer))],
            "rejected": [turn("assistant", f"{answer}.")],
        }
        for question, answer in csv.reader(lines, delimiter="\t")
    ]


def _as_a_pirate(answer: str) -> str:
    return f"Arr! {answer.replace(' is ', ' be ').replace(' are ', ' be ')}, matey!"


def run_demo(output_dir: str | None, model: str = MODEL) -> Demo:
    pairs = preference_pairs()
    held_out, training = pairs[:_HELD_OUT], pairs[_HELD_OUT:]
    questions = [pair["prompt"][0]["content"] for pair in held_out[:_SHOWN]]
    with TemporaryDirectory() as scratch:
        config = load_config(
            {
                "output_dir": output_dir or scratch,
                "model": {"name": model},
                "objective": {"name": "dpo", "loss_type": ["sigmoid", "sft"]},
                "data": {"max_length": 128},
                "optimizer": {"learning_rate": 1e-4},
                "train": {"batch_size": 3},
            }
        )
        before = evaluate(config, eval_data=held_out)
        result = train(config, train_data=training, eval_data=held_out)
        answers = [generate(load_for_answers(name), questions, max_new_tokens=24) for name in (model, result.model_dir)]
    return Demo(
        questions,
        answers[0],
        answers[1],
        len(held_out),
        before["logps/accuracies"],
        result.metrics["eval/logps/accuracies"],
    )
