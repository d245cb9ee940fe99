"""Checking the options of `generate`, `sample` and the command line."""

import json
from typing import Any

from jaxrl.errors import UserError
from jaxrl.inference.search.config import GenerationConfig


def check_sampling(temperature: float, top_k: int, top_p: float, min_p: float) -> None:
    """Refuses a filter that greedy decoding would ignore."""
    if temperature == 0 and (top_k or top_p < 1 or min_p):
        raise UserError("top-k, top-p and min-p apply to sampling. Also set a temperature, for example 1.")


def read_template_options(text: str | None) -> dict[str, Any]:
    """Parses the value of `--chat-template-kwargs`."""
    example = """Write it as '{"enable_thinking": false}'."""
    try:
        options = {} if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"--chat-template-kwargs is not valid JSON ({error}). {example}") from error
    if not isinstance(options, dict):
        raise UserError(f"--chat-template-kwargs is not a JSON object. {example}")
    return options


def read_options(
    max_new_tokens: int | None, temperature: float, top_k: int, top_p: float, min_p: float, num_beams: int | None = None
) -> GenerationConfig:
    """Checks the arguments, and gives them as changes to a generation config."""
    check_sampling(temperature, top_k, top_p, min_p)
    if not temperature:
        return GenerationConfig.of(max_new_tokens=max_new_tokens, num_beams=num_beams, do_sample=False)
    return GenerationConfig.of(
        max_new_tokens=max_new_tokens,
        # Beams are never sampled, so the model's own number of them does not apply.
        num_beams=1 if num_beams is None else num_beams,
        do_sample=True,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
    )
