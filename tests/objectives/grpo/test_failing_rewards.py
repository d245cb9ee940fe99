import asyncio
import json
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from jaxrl import UserError
from jaxrl.errors import TransientError
from jaxrl.objectives.grpo import calling
from jaxrl.objectives.grpo.rewards import scoring as rewards_module
from jaxrl.user_code import UserCode
from tests.objectives.grpo.test_rewards import COLUMNS, PLACES, rewards


class RateLimitError(Exception):
    pass


def test_a_reward_is_tried_again_with_growing_waits_and_only_its_last_try_is_logged(monkeypatch, caplog):
    waits, tries, steady_calls = [], iter(range(9)), []
    monkeypatch.setattr(rewards_module, "FIRST_WAIT_SECONDS", 2)
    monkeypatch.setattr(time, "sleep", waits.append)

    def judge(log_metric):
        log_metric("try", number := next(tries))
        if number < 3:
            raise RateLimitError(429)
        return [1] * 4

    values, notes = rewards(judge, lambda: steady_calls.append(1) or [0] * 4)(COLUMNS, PLACES, None)
    assert (values, notes.metrics, waits, steady_calls) == ([[1] * 4, [0] * 4], [("try", 3)], [2, 8, 32], [1])
    assert caplog.text.count("The reward judge raised RateLimitError(429)") == 3


@pytest.mark.parametrize("error", [RateLimitError(429), ConnectionError("refused")])
def test_a_service_that_stays_down_is_a_passing_failure_and_is_not_asked_about_each_group(error):
    calls = []

    def judge():
        calls.append(None)
        raise error

    with pytest.raises(TransientError, match=r"judge raised .* on the batch that starts with f line 1") as raised:
        rewards(judge, reward_retries=1)(COLUMNS, PLACES, None)
    assert len(calls) == 2
    assert isinstance(raised.value, UserError)


def exits():
    sys.exit()


async def exits_in_a_task():
    async def test_case():
        sys.exit(0)

    await asyncio.gather(test_case())


@pytest.mark.parametrize("function", [exits, exits_in_a_task])
def test_exit_is_a_mistake_that_names_the_reward(function):
    with pytest.raises(UserError, match=f"The reward {function.__name__} raised SystemExit") as raised:
        rewards(function)(COLUMNS, PLACES, None)
    assert not isinstance(raised.value, TransientError)


def test_exit_while_a_file_loads_is_a_mistake(tmp_path):
    (file := tmp_path / "r.py").write_text("raise SystemExit")
    with pytest.raises(UserError, match="raised SystemExit"):
        rewards(rewards=f"{file}:f")


def spins(released):
    while not released.is_set():
        pass


def waits_for_a_pool(released):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(released.wait, [60] * 4))


def scores_any_error_as_zero(released):
    with suppress(BaseException):
        released.wait(60)
    return [0] * 4


async def never_answers(released):
    await asyncio.sleep(60)


@pytest.mark.parametrize("on_main_thread", [True, False])
@pytest.mark.parametrize("function", [spins, waits_for_a_pool, scores_any_error_as_zero, never_answers])
def test_a_reward_that_hangs_meets_its_time_limit(function, on_main_thread):
    released = threading.Event()
    limited = rewards(lambda: function(released), reward_timeout=0.2, reward_retries=0)

    def call():
        with pytest.raises(TransientError, match=r"TimeoutError\('no result within 0.2 s'\) on"):
            limited(COLUMNS, PLACES, None)

    call() if on_main_thread else ThreadPoolExecutor().submit(call).result()
    released.set()


def test_a_reward_with_a_time_limit_may_set_alarms_of_its_own():
    def sets_an_alarm():
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return [signal.alarm(0)] * 4

    assert rewards(sets_an_alarm, reward_timeout=60)(COLUMNS, PLACES, None)[0] == [[0] * 4]


POOL = """
from multiprocessing import get_context
def count(ids):
    return len(ids)
def pooled(completion_ids):
    with get_context("spawn").Pool(1) as pool:
        return pool.map_async(count, completion_ids).get(120)
"""


def test_a_file_of_any_name_may_use_a_spawn_pool(tmp_path):
    (file := tmp_path / "json.v2.py").write_text(POOL)
    assert rewards(rewards=f"{file}:pooled", reward_retries=0)(COLUMNS, PLACES, None)[0] == [[1, 2, 3, 4]]


def test_an_asynchronous_reward_that_blocks_its_loop_is_tried_again_on_another(monkeypatch):
    monkeypatch.setattr(calling, "_SECONDS_TO_ANSWER", 0.05)
    tries, release = [], threading.Event()

    async def judge():
        tries.append(None)
        if len(tries) == 1:
            release.wait()
        return [1] * 4

    values, _ = rewards(judge, reward_timeout=0.5)(COLUMNS, PLACES, None)
    release.set()
    assert (values, len(tries)) == ([[1] * 4], 2)


def test_a_failure_inside_a_library_is_traced_to_the_user_s_line():
    with pytest.raises(UserError, match=r"JSONDecodeError.* \(.*test_failing_rewards.py line"):
        rewards(lambda: json.loads("<html>"))(COLUMNS, PLACES, None)


def test_a_service_that_is_down_while_the_file_loads_is_a_passing_failure(tmp_path):
    (tmp_path / "judge.py").write_text("raise ConnectionError('refused')")
    with pytest.raises(TransientError, match=r"loading .*judge.py raised ConnectionError"):
        UserCode("objective.rewards", str(tmp_path / "judge.py"), "judge").load()
