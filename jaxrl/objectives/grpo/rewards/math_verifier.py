"""Comparing mathematical answers with math-verify, in processes of its own.

Its own time limits need the main thread and SIGALRM, and cannot end a long call into C. The processes are new
programs, since a fork of the run would hold its TPU.
"""

import functools
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from jaxrl.errors import RunError, UserError
from jaxrl.objectives.grpo.rewards.answers import (
    after_last_word,
    has_words,
    marked_answer,
    plain_number,
    without_asides,
)

CPU_SECONDS = 5.0
_MOST_WORKERS = 16
_PAIRS_FOR_A_WORKER = 16
_DELIMITED = re.compile(r"(?<!\\)\$.+(?<!\\)\$|\\[(\[]", re.DOTALL)
_SUFFIXES = "[cmk]m|[km]g|ml|ft|in|lbs?|oz|hrs?|min|sec|mph|st|nd|rd|th"
_LAST_LETTERS = re.compile(rf"(?:(?<=[\s}}])[a-z]|(?<=\d)(?!(?:{_SUFFIXES})\b)[a-z]{{1,3}})(?=\s?(?:\$|\\[)\]]))")
_OPENING = re.compile(r"\$|\\[(\[]")

Question = tuple[str, str | None]

# A reward's pool that forks while another thread starts a worker would inherit a pipe whose end `Popen` waits for.
_STARTING = threading.Lock()
os.register_at_fork(before=_STARTING.acquire, after_in_parent=_STARTING.release, after_in_child=_STARTING.release)


def for_parsing(text: str) -> str:
    """The text's answer, spelt so that math-verify reads all of it."""
    return _LAST_LETTERS.sub(_as_variables, _delimited(without_asides(text)))


def _as_variables(letters: re.Match[str]) -> str:
    """The letters in braces, unless they are a number's unit. math-verify takes `c` for one in `2a + c`."""
    formula = _OPENING.split(letters.string[max(letters.start() - 64, 0) : letters.end()])[-1]
    return letters[0] if plain_number(formula) is not None else "".join(f"{{{letter}}}" for letter in letters[0])


def _delimited(text: str) -> str:
    r"""The text's answer in delimiters. Without them, math-verify reads `2\sqrt{3}` as 2."""
    text = (marked_answer(text) or text).strip()
    if (number := plain_number(text)) is not None and not re.search(r"[.%]", text):
        return f"${number}$"
    if _DELIMITED.search(text):
        return text
    if not has_words(text) or "\\" in text.partition(" ")[0] or len(text.split()) == 1:
        return f"${text.removesuffix('.').strip('$')}$"
    formula = after_last_word(text).strip(" \n:*").removesuffix(".")
    return f"${formula}$" if re.search(r"[\\^]|\d[a-z]\b", formula) else text


class _Worker:
    def __init__(self) -> None:
        # `-P` keeps the worker's folder, whose modules have common names, off its path.
        command = [sys.executable, "-P", os.fspath(Path(__file__).with_name("math_worker.py")), str(CPU_SECONDS)]
        pipe = subprocess.PIPE
        with _STARTING:
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
        self.stop = weakref.finalize(self, _stop, self._process, os.getpid())

    def ask(self, question: Question) -> None:
        print(json.dumps(question), file=self._process.stdin, flush=True)

    def reply(self) -> bool | None:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise ChildProcessError("math-verify's process has ended")
        return json.loads(line)


def _stop(process: subprocess.Popen[str], owner: int) -> None:
    # A reward's process pool may have forked us.
    if os.getpid() == owner:
        with suppress(OSError), process:
            os.killpg(process.pid, signal.SIGKILL)


class MathVerifier:
    def __init__(self) -> None:
        if importlib.util.find_spec("math_verify") is None:
            raise UserError("objective.rewards: math needs the math-verify package. Install it, or jaxrl's math extra.")
        self._idle: list[_Worker] = []
        self._permits = threading.Semaphore(min(os.cpu_count() or 1, _MOST_WORKERS))
        self.can_read = functools.lru_cache(2**16)(self._can_read)

    def _can_read(self, answer: str) -> bool:
        if plain_number(marked_answer(answer) or answer) is not None:
            return True
        try:
            return bool(self._ask([(for_parsing(answer), None)])[0])
        except OSError as error:
            raise RunError("math-verify's process has ended. Check that `import math_verify` works.") from error

    def compare(self, answers: Sequence[str], completions: Sequence[str]) -> list[bool | None]:
        """Whether each completion gives its answer. None where that was not decided within the time limit."""
        return self._ask(list(zip(map(for_parsing, answers), map(for_parsing, completions), strict=True)))

    def _ask(self, questions: Sequence[Question]) -> list[bool | None]:
        distinct = list(dict.fromkeys(questions))
        verdicts: dict[Question, bool | None] = {}
        with self._borrowed(len(distinct) // _PAIRS_FOR_A_WORKER + 1) as workers:
            for start in range(0, len(distinct), len(workers)):
                turns = list(zip(workers, distinct[start : start + len(workers)], strict=False))
                for worker, question in turns:
                    worker.ask(question)
                for worker, question in turns:
                    verdicts[question] = worker.reply()
        return [verdicts[question] for question in questions]

    @contextmanager
    def _borrowed(self, most: int) -> Iterator[list[_Worker]]:
        """Waits for one worker, and takes further ones that other threads leave free."""
        workers: list[_Worker] = []
        with ExitStack() as permits:
            try:
                while len(workers) < most and self._permits.acquire(blocking=not workers):
                    permits.callback(self._permits.release)
                    try:
                        workers.append(self._idle.pop())
                    except IndexError:
                        workers.append(_Worker())
                yield workers
            except BaseException:
                # Their next replies would be to the questions that were interrupted.
                for worker in workers:
                    worker.stop()
                raise
            self._idle.extend(workers)
