"""One completion's conversation with its tools, on the host that runs them."""

import copy
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial

from jaxrl.data.records.messages import Message
from jaxrl.data.text.dialects import TemplateFailure
from jaxrl.errors import UserError
from jaxrl.inference.completions import Reply
from jaxrl.interrupts import in_background
from jaxrl.objectives.grpo.config import GRPOConfig
from jaxrl.objectives.grpo.turns.calls import Result, run_calls
from jaxrl.objectives.grpo.turns.chat import CUT, ToolChat
from jaxrl.objectives.grpo.turns.environments import Environment
from jaxrl.objectives.grpo.turns.images import Pieces, ToolImages, UnexpectedImage, as_parts, images_of, text_of
from jaxrl.objectives.rollout import ToolCounts
from jaxrl.objectives.setup import Tool


class Episode:
    def __init__(
        self,
        config: GRPOConfig,
        prompt: Sequence[int],
        chat: ToolChat | None,
        images: ToolImages,
        tools: Mapping[str, Tool],
        environment: Environment | None,
    ) -> None:
        """With no `chat`, there are no tools, and the first turn is the last."""
        self._config, self._prompt, self._chat, self._images = config, list(prompt), chat, images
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
        calls, timeout = copy.deepcopy(calls), self._config.tool_timeout
        run = partial(run_calls, calls, self.tools, self._images, timeout, self._abandon)
        return in_background(run)

    def reply(self, results: Sequence[Result]) -> Reply:
        """The tokens in which the model reads the results. If they leave it no room, there are none, and it ends."""
        if not (results and self._chat):
            return Reply([])
        if refused := next((result for result in results if isinstance(result.error, UnexpectedImage)), None):
            raise UserError(f"The tool {refused.name} {refused.error}")
        length, limit = self._config.max_completion_length, self._config.max_tool_result_length
        cut = partial(self._chat.cut, limit=limit or length, kept=limit or length // 2)
        kept = [result._replace(pieces=_with_text_cut(result.pieces, cut)) for result in results]
        try:
            ids = self._chat.result_ids([_for_template(result) for result in kept], self._turn)
        except TemplateFailure:
            # The model chose how many results there are, and their names.
            ids = []
        reply = self._images.reply(ids, [image for result in kept for image in images_of(result.pieces)])
        fits = 0 < len(reply.tokens) < length - len(self._tokens)
        whole = sum(
            fits and new.pieces == old.pieces and not any(image.tiling for image in images_of(new.pieces))
            for new, old in zip(kept, results, strict=True)
        )
        self.counts = ToolCounts(
            self.counts.calls + len(results),
            self.counts.failures + sum(result.error is not None for result in results),
            self.counts.cuts + len(results) - whole,
        )
        if not fits:
            return Reply([])
        self._messages += [{"role": "tool", "name": x.name, "content": self._images.content(x.pieces)} for x in kept]
        self._tokens += reply.tokens
        return reply

    def messages(self, tokens: Sequence[int]) -> list[Message] | None:
        """The whole completion `tokens` as the assistant's turns and the tools' results. None if there are no tools."""
        if not self._chat:
            return None
        last_turn = tokens[len(self._tokens) :]
        return self._messages + ([self._chat.parse(last_turn, self._prompt + self._tokens)] if last_turn else [])

    def _abandon(self, tool: str) -> None:
        if self.environment and hasattr(type(self.environment.instance), tool):
            self.environment.abandon_call()


def _with_text_cut(pieces: Pieces, cut: Callable[[str], str]) -> Pieces:
    """A result whose text is cut as a whole. The images that stood in what is lost follow the rest."""
    if (text := cut(whole := text_of(pieces))) == whole:
        return pieces
    kept: Pieces = ()
    for number, piece in enumerate(pieces):
        if isinstance(piece, str):
            if len(piece) > len(text) - len(CUT):
                return *kept, text, *images_of(pieces[number:])
            piece, text = text[: len(piece)], text[len(piece) :]
        kept += (piece,)
    return *kept, text


def _for_template(result: Result) -> Message:
    message: Message = {"role": "tool", "name": result.name, "content": text_of(result.pieces)}
    return message | {"parts": as_parts(result.pieces)} if images_of(result.pieces) else message
