"""A batch's completions of several turns. Each host runs the tools of its own groups, and all read the results."""

import copy
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import replace
from functools import partial
from typing import Any

from jaxrl.data.example import Example
from jaxrl.data.records.record import Dropped, Record
from jaxrl.data.text.encoding import Encoder
from jaxrl.data.text.overlong import require_whole
from jaxrl.devices import stopping
from jaxrl.devices.hosts import from_every_host
from jaxrl.errors import UserError
from jaxrl.interrupts import in_background
from jaxrl.objectives.grpo.config import GRPOConfig
from jaxrl.objectives.grpo.rewards.calling import Call
from jaxrl.objectives.grpo.turns.calls import Result, text_of_parts
from jaxrl.objectives.grpo.turns.environments import Environment, environment_error
from jaxrl.objectives.grpo.turns.episode import Episode
from jaxrl.objectives.grpo.turns.toolbox import Toolbox

Member = tuple[int, int]
"""A prompt's number, and that of a completion in its group."""

# The hosts wait for each other, so none waits long for its own tools.
_WAIT_SECONDS = 0.05


class Episodes:
    """The sampler's `Turns` for one draw. Every host makes one, and calls its methods in the same order."""

    def __init__(
        self,
        config: GRPOConfig,
        toolbox: Toolbox,
        encoder: Encoder,
        prompts: Sequence[Example],
        group: int,
        own: Sequence[int],
        warn: Callable[[str], None],
    ) -> None:
        """Resets an environment for each completion, if there are environments.

        Args:
            config: The limits.
            toolbox: The tools and the environments.
            encoder: Encodes a prompt to which an environment has added.
            prompts: The batch's examples, with their records.
            group: The number of completions for each.
            own: The numbers of the prompts whose tools and environments run on this host.
            warn: Gets what the user should know of, on every host.
        """
        self._config, self._toolbox, self._warn = config, toolbox, warn
        self._records = [example.record for example in prompts if example.record]
        members = [(number, member) for number in own for member in range(group)]
        self._environments = {key: pool.take() for key in members if (pool := toolbox.pool(self._records[key[0]]))}
        self.observations = [[""] * group for _ in prompts]
        """What each completion's `reset` added to its prompt."""
        if toolbox.has_environment:
            for share in from_every_host(lambda: stopping.anywhere(self._reset)):
                for number, member, text in share:
                    self.observations[number][member] = text
        self.prompts = list(map(partial(observed, toolbox, encoder), prompts, self.observations))
        """Each completion's own prompt."""
        for prompt, examples in zip(prompts, self.prompts, strict=True):
            if any(example.cuts and example is not prompt for example in examples):
                warn("What an environment's reset returned made a prompt too long. Raise data.max_prompt_length.")

        self._episodes: dict[Member, Episode] = {}
        for number, member in members:
            record, environment = self._records[number], self._environments.get((number, member))
            ids, tools = self.prompts[number][member].prompt.tolist(), toolbox.functions(record, environment)
            self._episodes[number, member] = Episode(config, ids, toolbox.chat(record), tools, environment)
        self._running: dict[Member, futures.Future[list[Result]]] = {}
        self._unanswered = 0
        """The turns of all hosts that wait for a reply."""

    def group(self, prompt: int) -> list[Episode]:
        """The episodes of one of this host's own prompts."""
        return [self._episodes[prompt, member] for member in range(len(self.prompts[prompt]))]

    def turn_ended(self, prompt: int, member: int, tokens: Sequence[int]) -> None:
        self._unanswered += 1
        if episode := self._episodes.get((prompt, member)):
            self._running[prompt, member] = episode.end_turn([int(token) for token in tokens])

    def replies(self, wait: bool) -> dict[Member, list[int]]:
        if not self._unanswered:
            return {}
        ready = [reply for share in from_every_host(lambda: self._own_replies(wait)) for reply in share]
        self._unanswered -= len(ready)
        for *_, warnings in ready:
            for warning in warnings:
                self._warn(warning)
        return {(prompt, member): ids for prompt, member, ids, _ in ready}

    def close(self) -> None:
        """Frees the environments for another draw, once the rewards are done with them."""
        for (number, _), environment in self._environments.items():
            if pool := self._toolbox.pool(self._records[number]):
                pool.give_back(environment)
        self._environments = {}

    def _own_replies(self, wait: bool) -> list[tuple[int, int, list[int], list[str]]]:
        if wait:
            stopping.anywhere(lambda: futures.wait(self._running.values(), _WAIT_SECONDS, futures.FIRST_COMPLETED))
        replies = []
        for key in [key for key, results in self._running.items() if results.done()]:
            episode, results = self._episodes[key], self._running.pop(key).result()
            # Without the error's own message, which would make each warning a new one.
            warnings = [
                f"The tool {result.name} raised {type(result.error).__name__}, which the model read as an error. "
                "See completions.jsonl."
                for result in results
                if result.error is not None and result.name in episode.tools
            ]
            replies.append((*key, episode.reply(results), warnings))
        return replies

    def _reset(self) -> list[tuple[int, int, str]]:
        """Resets this host's environments side by side, and gives what each returned."""

        def reset(environment: Environment, record: Record) -> Any:
            row = copy.deepcopy(self._toolbox.reset_arguments(record))
            return Call(lambda: environment.call("reset", **row), {}, self._config.tool_timeout).result()

        started = {
            key: in_background(partial(reset, x, self._records[key[0]])) for key, x in self._environments.items()
        }
        observations = []
        for key, outcome in started.items():
            place = self._records[key[0]].place
            if error := outcome.exception():
                raise environment_error("The environment's constructor or reset", error, place) from error
            value = outcome.result()
            if (text := value if isinstance(value, str) else text_of_parts(value)) is None and value is not None:
                raise UserError(f"The environment's reset returned {value!r:.60} on {place}. Return text or None.")
            observations.append((*key, text or ""))
        return observations


def observed(toolbox: Toolbox, encoder: Encoder, prompt: Example, observations: Sequence[str]) -> list[Example]:
    """For each observation, `prompt` with that text after its last message's. Equal ones share one example."""

    def with_text(text: str) -> Example:
        assert prompt.record
        *earlier, last = prompt.record.fields["prompt"]
        content = last["content"]
        content = content + text if isinstance(content, str) else [*content, {"type": "text", "text": text}]
        fields = {**prompt.record.fields, "prompt": [*earlier, {**last, "content": content}]}
        record = replace(prompt.record, fields=fields, notes=set(), used=set())
        try:
            example = encoder.finish(toolbox.encode(encoder, record))
        except Dropped as cause:
            raise UserError(
                f"{record.place}, with what reset returned: {cause}. Raise data.max_prompt_length."
            ) from cause
        # A batch cannot lose a prompt, so under `drop` it is cut.
        if encoder.config.if_too_long == "refuse":
            require_whole(record, example, "refuse", encoder.limits)
        return example

    examples = {text: with_text(text) if text else prompt for text in dict.fromkeys(observations)}
    return [examples[text] for text in observations]
