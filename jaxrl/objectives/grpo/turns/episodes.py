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
from jaxrl.inference.completions import PlacedImage, Reply
from jaxrl.interrupts import in_background
from jaxrl.objectives.grpo.calling import Call
from jaxrl.objectives.grpo.config import GRPOConfig
from jaxrl.objectives.grpo.turns.calls import Result, text_of_parts
from jaxrl.objectives.grpo.turns.environments import Environment, environment_error
from jaxrl.objectives.grpo.turns.episode import Episode
from jaxrl.objectives.grpo.turns.images import (
    ImageCodec,
    Pieces,
    UnexpectedImage,
    as_parts,
    has_image,
    images_of,
    text_of,
)
from jaxrl.objectives.grpo.turns.toolbox import Toolbox

Member = tuple[int, int]
"""A prompt's number, and that of a completion in its group."""
Observation = str | list[Any]
"""What `reset` added to a prompt: text, or else its pieces as one `ImageCodec` writes those of a whole group."""

# The hosts wait for each other, so none waits long for its own tools.
_WAIT_SECONDS = 0.05
_SCALED_DOWN = (
    "An image from an environment's reset was scaled down, to fit objective.max_tool_image_length and "
    "data.max_prompt_length."
)
_NO_ROOM = "A result with an image did not fit, and its completion ended. Raise objective.max_completion_length."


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
        self.observations: list[list[Observation]] = [[""] * group for _ in prompts]
        """What each completion's `reset` added to its prompt."""
        if toolbox.has_environment:
            for share in from_every_host(lambda: stopping.anywhere(self._reset)):
                for number, member, observation in share:
                    self.observations[number][member] = observation
        self.prompts = list(map(partial(observed, toolbox, encoder), prompts, self.observations))
        """Each completion's own prompt."""
        for prompt, examples in zip(prompts, self.prompts, strict=True):
            if any(example.cuts and example is not prompt for example in examples):
                warn("What an environment's reset returned made a prompt too long. Raise data.max_prompt_length.")
            if any(image.tiling for example in examples if example is not prompt for image in example.images):
                warn(_SCALED_DOWN)

        self._episodes: dict[Member, Episode] = {}
        for number, member in members:
            record, environment = self._records[number], self._environments.get((number, member))
            ids, tools = self.prompts[number][member].prompt.tolist(), toolbox.functions(record, environment)
            chat = toolbox.chat(record)
            self._episodes[number, member] = Episode(config, ids, chat, toolbox.images, tools, environment)
        self._running: dict[Member, futures.Future[list[Result]]] = {}
        self._codec = ImageCodec()
        self._unanswered = 0
        """The turns of all hosts that wait for a reply."""

    def group(self, prompt: int) -> list[Episode]:
        """The episodes of one of this host's own prompts."""
        return [self._episodes[prompt, member] for member in range(len(self.prompts[prompt]))]

    def turn_ended(self, prompt: int, member: int, tokens: Sequence[int]) -> None:
        self._unanswered += 1
        if episode := self._episodes.get((prompt, member)):
            self._running[prompt, member] = episode.end_turn([int(token) for token in tokens])

    def replies(self, wait: bool) -> dict[Member, Reply]:
        if not self._unanswered:
            return {}
        ready = [reply for share in from_every_host(lambda: self._own_replies(wait)) for reply in share]
        self._unanswered -= len(ready)
        for *_, warnings in ready:
            for warning in warnings:
                self._warn(warning)
        read = self._codec.read_image
        return {
            (prompt, member): Reply(ids, [PlacedImage(start, read(info), shift) for start, info, shift in images])
            for prompt, member, ids, images, _ in ready
        }

    def close(self) -> None:
        """Frees the environments for another draw, once the rewards are done with them."""
        for (number, _), environment in self._environments.items():
            if pool := self._toolbox.pool(self._records[number]):
                pool.give_back(environment)
        self._environments = {}

    def _own_replies(self, wait: bool) -> list[tuple[int, int, Sequence[int], list[Any], list[str]]]:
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
            ids, images = episode.reply(results)
            if not ids and any(images_of(result.pieces) for result in results):
                warnings.append(_NO_ROOM)
            # Any host may hold the row in which an image is read or trained on.
            written = [(start, self._codec.write_image(info), shift) for start, info, shift in images]
            replies.append((*key, ids, written, warnings))
        return replies

    def _reset(self) -> list[tuple[int, int, Observation]]:
        """Resets this host's environments side by side, and gives what each returned."""

        def reset(environment: Environment, record: Record) -> tuple[Any, Pieces]:
            row = copy.deepcopy(self._toolbox.reset_arguments(record))
            value = Call(lambda: environment.call("reset", **row), {}, self._config.tool_timeout).result()
            return value, self._toolbox.images.pieces(value) if has_image(value) else ()

        started = {
            key: in_background(partial(reset, x, self._records[key[0]])) for key, x in self._environments.items()
        }
        observations: list[tuple[int, int, Observation]] = []
        codecs = {number: ImageCodec() for number, _ in started}
        for key, outcome in started.items():
            place = self._records[key[0]].place
            if isinstance(error := outcome.exception(), UnexpectedImage):
                raise UserError(f"On {place}, the environment's reset {error}")
            if error:
                raise environment_error("The environment's constructor or reset", error, place) from error
            value, pieces = outcome.result()
            text = value if isinstance(value, str) else text_of_parts(value)
            if text is None and value is not None and not pieces:
                remedy = "Return text, images or None."
                raise UserError(f"The environment's reset returned {value!r:.60} on {place}. {remedy}")
            observations.append((*key, codecs[key[0]].write(pieces) if pieces else text or ""))
        return observations


def observed(toolbox: Toolbox, encoder: Encoder, prompt: Example, observations: Sequence[Observation]) -> list[Example]:
    """For each of a group's observations, `prompt` with it at the end of its last message. Equal ones share one."""

    def with_added(pieces: Pieces) -> Example:
        assert prompt.record
        *earlier, last = prompt.record.fields["prompt"]
        content = last["content"]
        if isinstance(content, str) and not images_of(pieces):
            content += text_of(pieces)
        else:
            content = [*(as_parts((content,)) if isinstance(content, str) else content), *as_parts(pieces)]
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

    codec = ImageCodec()
    added = [(each,) if isinstance(each, str) else codec.read(each) for each in observations]
    examples = {pieces: with_added(pieces) if any(pieces) else prompt for pieces in dict.fromkeys(added)}
    return [examples[pieces] for pieces in added]
