"""One completion's conversation with its tools, on the host that runs them."""

import copy
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial

from jaxrl.data.records.messages import Message
from jaxrl.data.text.dialects import TemplateFailure
from jaxrl.interrupts import in_background
from jaxrl.objectives.grpo.config import GRPOConfig
from jaxrl.objectives.grpo.turns.calls import Result, run_calls
from jaxrl.objectives.grpo.turns.chat import ToolChat
from jaxrl.objectives.grpo.turns.environments import Environment
from jaxrl.objectives.rollout import ToolCounts
from jaxrl.objectives.setup import Tool


class Episode:
    def __init__(
        self,
        config: GRPOConfig,
        prompt: Sequence[int],
        chat: ToolChat | None,
        tools: Mapping[str, Tool],
        environment: Environment | None,
    ) -> None:
        """With no `chat`, there are no tools, and the first turn is the last."""
        self._config, self._prompt, self._chat = config, list(prompt), chat
        self.tools, self.environment = tools, environment
        self.counts = ToolCounts()
        self._messages: list[Message] = []
        self._tokens: list[int] = []
        """Those that the messages account for."""
        self._turn: list[int] = []
        self._iterations = 0

    def end_turn(self, tokens: Sequence[int]) -> Future[list[Result]]:
        """Reads the turn with which `tokens` end, and starts its calls. One that ends the completion has no results."""
        calls = []
        if self._chat and self._iterations != self._config.max_tool_calling_iterations:
            self._messages, self._turn = self.messages(tokens) or [], list(tokens[len(self._tokens) :])
            self._tokens = list(tokens)
            calls = [call["function"] for call in self._messages[-1].get("tool_calls", ())]
        if not calls:
            nothing: Future[list[Result]] = Future()
            nothing.set_result([])
            return nothing
        self._iterations += 1
        # A copy, since a tool may edit its arguments.
        run = partial(run_calls, copy.deepcopy(calls), self.tools, self._config.tool_timeout, self._abandon)
        return in_background(run)

    def reply(self, results: Sequence[Result]) -> list[int]:
        """The tokens in which the model reads the results. If they leave it no room, there are none, and it ends."""
        if not (results and self._chat):
            return []
        length, limit = self._config.max_completion_length, self._config.max_tool_result_length
        texts = [self._chat.cut(result.text, limit or length, limit or length // 2) for result in results]
        messages = [{"role": "tool", "name": x.name, "content": text} for x, text in zip(results, texts, strict=True)]
        try:
            ids = self._chat.result_ids(messages, self._turn)
        except TemplateFailure:
            # The model chose how many results there are, and their names.
            ids = []
        fits = 0 < len(ids) < length - len(self._tokens)
        self.counts = ToolCounts(
            self.counts.calls + len(results),
            self.counts.failures + sum(result.error is not None for result in results),
            self.counts.cuts + sum(not fits or text != x.text for x, text in zip(results, texts, strict=True)),
        )
        if not fits:
            return []
        self._messages += messages
        self._tokens += ids
        return ids

    def messages(self, tokens: Sequence[int]) -> list[Message] | None:
        """The whole completion `tokens` as the assistant's turns and the tools' results. None if there are no tools."""
        if not self._chat:
            return None
        last_turn = tokens[len(self._tokens) :]
        return self._messages + ([self._chat.parse(last_turn, self._prompt + self._tokens)] if last_turn else [])

    def _abandon(self, tool: str) -> None:
        if self.environment and hasattr(type(self.environment.instance), tool):
            self.environment.abandon_call()
