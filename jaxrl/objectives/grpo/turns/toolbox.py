"""A run's tools and environments: loading and checking them, and putting their schemas into prompts."""

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from jaxrl.data.example import Example
from jaxrl.data.records.record import Record
from jaxrl.data.text.drafts import Draft
from jaxrl.data.text.encoding import Encoder
from jaxrl.data.text.templates import Templates
from jaxrl.errors import UserError, suggest
from jaxrl.objectives.grpo.turns.chat import ToolChat
from jaxrl.objectives.grpo.turns.config import ENVIRONMENTS, ToolKeys
from jaxrl.objectives.grpo.turns.environments import Environment, EnvironmentPool
from jaxrl.objectives.grpo.turns.images import ToolImages
from jaxrl.objectives.setup import RewardFunction, Setup, Tool
from jaxrl.user_code import accepted_by, with_source_hash

_CHOICE = "environment"
"""The field in which a record names its environment, if there are several."""


def has_environment(config: ToolKeys, setup: Setup[Any]) -> bool:
    return bool(config.environment or setup.environment_factory)


def has_turns(config: ToolKeys, setup: Setup[Any]) -> bool:
    return bool(config.tools or setup.tools) or has_environment(config, setup)


def open_toolbox(config: ToolKeys, setup: Setup[Any]) -> "Toolbox | None":
    """The tools and environments that the config names or Python gives, if there are any."""
    if has_turns(config, setup):
        return Toolbox(config, setup)
    if unread := config.changed(*ToolKeys.model_fields):
        raise UserError(f"objective.{unread[0]} has no effect without tools or an environment. Leave it out.")
    return None


class Toolbox:
    def __init__(self, config: ToolKeys, setup: Setup[Any]) -> None:
        """Loads the user's code, and refuses a tool with no schema and a chat template that cannot carry tools."""
        self._setup, tokenizer = setup, setup.pretrained.tokenizer
        self._functions = list(setup.tools or (code.load() for code in config.tool_code))
        factory = setup.environment_factory or (config.environment_code.load() if config.environment_code else None)
        factories: Mapping[Any, Any] = factory if isinstance(factory, Mapping) else {None: factory} if factory else {}
        self._pools: dict[str | None, EnvironmentPool] = {name: EnvironmentPool(x) for name, x in factories.items()}
        self._has_choice = isinstance(factory, Mapping)
        self.schemas = {name: _schemas([*self._functions, *x.tools.values()]) for name, x in self._pools.items()}
        """The tools that a prompt shows, by the name of its environment."""
        self.schemas = self.schemas or {None: _schemas(self._functions)}

        if not tokenizer.chat_template:
            raise UserError(
                "Tools and environments need a chat template, and the model has none. "
                "Choose an instruction-tuned model, or set model.chat_template_path."
            )
        if "tools" in setup.data.chat_template_kwargs:
            raise UserError("data.chat_template_kwargs has tools, but the objective's take their place. Leave it out.")
        self.images = ToolImages(setup.images, config.max_tool_image_length)
        if self._pools and config.max_tool_image_length and setup.data.image_length_mode != "total":
            raise UserError("data.max_prompt_length must count what reset returns. Leave data.image_length_mode out.")
        self._image_reader = setup.images if config.max_tool_image_length else None
        spelling = setup.images.spelling if setup.images else None
        self._templates = Templates(tokenizer, setup.data.chat_template_kwargs, setup.now, spelling)
        self._chats: dict[str, ToolChat] = {}
        chats = [self.chat(Record({_CHOICE: name}, 0, "The tools")) for name in self.schemas]
        self.examples = [chat.example() for chat in chats if chat]
        """For each set of tools, a call and its result as the chat template writes them."""

    @property
    def has_environment(self) -> bool:
        return bool(self._pools)

    @property
    def has_tools(self) -> bool:
        return any(self.schemas.values())

    @property
    def rewards(self) -> list[tuple[str, RewardFunction]]:
        """The `get_reward` of each class of environment that has one, under the name of that class."""
        pools = {pool.kind: pool for pool in self._pools.values() if "get_reward" in pool.methods}
        return [(kind.__name__, pool.reward()) for kind, pool in pools.items()]

    @property
    def versions(self) -> list[str]:
        """The name of each tool and environment, with a hash of its source."""
        versions = [with_source_hash(function.__name__, function) for function in self._functions]
        for pool in self._pools.values():
            versions += [with_source_hash(f"{pool.kind.__name__}.{name}", x) for name, x in pool.methods.items()]
        return versions

    def complete(self, record: Record) -> None:
        """Gives an environment's record that has no prompt an empty one, for `reset` to fill."""
        if self._pools and ENVIRONMENTS in record.fields:
            raise record.error(ENVIRONMENTS, "reward functions get the environments under that name. Rename it.")
        if self._pools and "prompt" not in record.fields:
            record.fields = {**record.fields, "prompt": [{"role": "user", "content": ""}]}

    def encode(self, encoder: Encoder, record: Record) -> Draft:
        """Drafts a record's prompt, with the schemas of its tools. Its example keeps the record."""
        if isinstance(prompt := record.content("prompt"), str):
            remedy = "Write it as a list of messages, or set data.columns to {question: prompt}."
            raise record.error("prompt", f"it is plain text, but tools and environments need a conversation. {remedy}")
        if record.has("tools"):
            record.notes.add("the field tools goes to the rewards alone: the prompt shows the objective's tools")
        offered, own = self._with_tools(record), {"tools": record.fields["tools"]} if "tools" in record.fields else {}
        draft = encoder.prompt(offered, prompt)
        # So that the template is tried with the record's own variables before weights load.
        self.chat(record)
        # The encoder puts stand-ins for images into the fields.
        fields = {name: value for name, value in offered.fields.items() if name != "tools"} | own

        def finish(example: Example) -> Example:
            if self._pools and not all(image.contents for image in example.images):
                raise record.error("prompt", "an environment's prompt cannot hold images. Have reset return them.")
            if self._pools:
                record.notes.discard("the prompt is empty")
            return replace(example, record=replace(offered, fields=fields))

        return draft.then(finish)

    def chat(self, record: Record) -> ToolChat | None:
        """The chat template with the record's tools and variables. None if its environment has no tools."""
        if not self.schemas[self._choice(record)]:
            return None
        template = self._templates.of(self._with_tools(record))
        if (key := repr(template.options)) not in self._chats:
            pretrained = self._setup.pretrained
            self._chats[key] = ToolChat(pretrained.tokenizer, template, pretrained.stop_ids, self._image_reader)
        return self._chats[key]

    def pool(self, record: Record) -> EnvironmentPool | None:
        """Where the record's environments come from."""
        return self._pools.get(self._choice(record))

    def reset_arguments(self, record: Record) -> dict[str, Any]:
        """What `reset` gets: those of the record's fields that it takes, less the one that chose the environment."""
        row = {name: value for name, value in record.fields.items() if not (self._has_choice and name == _CHOICE)}
        return accepted_by(self._pools[self._choice(record)].methods["reset"], row)

    def functions(self, record: Record, environment: Environment | None) -> dict[str, Tool]:
        """What one completion of the record may call, by name."""
        functions = {function.__name__: function for function in self._functions}
        if environment and (pool := self.pool(record)):
            for name, method in pool.tools.items():
                is_async = inspect.iscoroutinefunction(method)
                functions[name] = getattr(environment.instance, name) if is_async else partial(environment.call, name)
        return functions

    def _with_tools(self, record: Record) -> Record:
        # As text, from which no null is left out.
        return replace(record, fields={**record.fields, "tools": json.dumps(self.schemas[self._choice(record)])})

    def _choice(self, record: Record) -> str | None:
        name = record.fields.get(_CHOICE) if self._has_choice else None
        if not isinstance(name, str | None) or name not in self.schemas:
            hint = suggest(name, map(str, self._pools))
            raise record.error(_CHOICE, f"{name!r:.60} is not a key of environment_factory. {hint}")
        return name


def _schemas(functions: list[Callable[..., Any]]) -> list[dict[str, Any]]:
    from transformers.utils import get_json_schema

    schemas: dict[str, dict[str, Any]] = {}
    for function in functions:
        if not (inspect.isfunction(function) or inspect.ismethod(function)):
            raise UserError(f"The tool {function!r:.60} is not a Python function. Wrap it in one, with a docstring.")
        if (name := function.__name__) in schemas:
            raise UserError(f"Two tools are named {name}, and the model calls a tool by its name. Rename one.")
        try:
            schemas[name] = get_json_schema(function)
        except Exception as error:
            raise UserError(
                f"The tool {function.__qualname__} has no schema: {str(error).rstrip('.!')}. Give it a docstring, and "
                "each argument a type hint and a line under Args. A method that is no tool needs a name with a "
                "leading underscore."
            ) from error
    return list(schemas.values())
