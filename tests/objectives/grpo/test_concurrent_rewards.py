"""Rewards that get each group as it ends. Barriers and events show what overlaps, with no clock."""

import threading
from contextlib import closing

import pytest

from jaxrl import UserError
from jaxrl.errors import TransientError
from jaxrl.objectives.grpo.rewards import share as share_module
from jaxrl.objectives.grpo.rewards.share import Share
from jaxrl.objectives.grpo.threads import DaemonPool
from jaxrl.objectives.grpo.turns.environments import Environment
from tests.objectives.grpo.test_rewards import COLUMNS, PLACES, rewards

PATIENCE = 60


def add(share, *indices):
    for index in indices:
        rows = slice(2 * index, 2 * index + 2)
        inputs = {name: values[rows] for name, values in COLUMNS.items()}, PLACES[rows]
        share.add(index, lambda inputs=inputs: inputs)


def score(chosen):
    """The groups end in the other order."""
    with closing(Share(chosen, None)) as share:
        add(share, 1, 0)
        return share.finish()


def test_threads_end_when_their_pool_is_closed_or_their_environment_is_dropped():
    pool, together = DaemonPool(2), threading.Barrier(2, timeout=PATIENCE)

    def meet():
        together.wait()
        return threading.current_thread()

    class Seeing:
        thread = staticmethod(threading.current_thread)

    threads = [each.result() for each in [pool.submit(meet), pool.submit(meet)]]
    pool.close()
    threads.append(Environment(Seeing).call("thread"))
    for thread in threads:
        thread.join(PATIENCE)
    assert [thread.is_alive() for thread in set(threads)] == [False] * 3


def test_the_results_are_those_of_one_call_on_the_main_thread_which_is_the_default():
    calls = []

    def judge(completion_ids, log_metric, log_extra):
        calls.append((len(completion_ids), threading.current_thread() is threading.main_thread()))
        log_extra("last", [ids[-1] for ids in completion_ids])
        for ids in completion_ids:
            log_metric("tokens", len(ids))
        return map(sum, completion_ids)

    async def other(answer):
        return [None if each is None else 1 for each in answer]

    for concurrent in (False, True):
        columns, values, notes = score(rewards(judge, other, concurrent_rewards=concurrent))
        assert (columns, values) == (COLUMNS, [[1, 3, 6, 10], [1, 1, 1, None]])
        assert (notes.extra, notes.metrics) == ({"last": list("1234")}, [("tokens", n) for n in (1, 2, 3, 4)])
    assert calls == [(4, True), (2, False), (2, False)]


def test_all_rewards_of_all_groups_run_side_by_side_before_the_share_is_whole():
    met = threading.Barrier(5, timeout=PATIENCE)

    def waits(completions):
        met.wait()
        return [1, 1]

    with closing(Share(rewards(waits, waits, concurrent_rewards=True), None)) as share:
        add(share, 0, 1)
        met.wait()
        assert share.finish()[1] == [[1] * 4] * 2


def test_built_in_rewards_need_no_key_and_keep_their_order():
    chosen = rewards(rewards=["length", "final_number"])
    assert chosen.by_group == ["final_number"]
    assert score(chosen)[1] == [[0.75, 0.5, 0.25, 0], [1, 1, 1, None]]


def test_calls_are_bounded_and_closing_starts_and_repeats_no_more(monkeypatch):
    monkeypatch.setattr(share_module, "CALLS_AT_ONCE", 1)
    threads, started, released = [], threading.Event(), threading.Event()

    def fails():
        threads.append(threading.current_thread())
        started.set()
        released.wait(PATIENCE)
        raise ConnectionError

    with closing(Share(rewards(fails, concurrent_rewards=True), None)) as share:
        add(share, 0, 1)
        assert started.wait(PATIENCE)
    released.set()
    threads[0].join(PATIENCE)
    assert (len(threads), threads[0].is_alive()) == (1, False)


def test_only_the_group_that_failed_is_tried_again():
    calls = []

    def flaky(answer):
        calls.append(answer[0])
        if answer[0] == "-3" and calls.count("-3") == 1:
            raise ConnectionError
        return [1, 1]

    assert score(rewards(flaky, concurrent_rewards=True))[1] == [[1] * 4]
    assert (calls.count(1200), calls.count("-3")) == (1, 2)


def test_a_mistake_names_its_row_and_a_hanging_call_meets_its_time_limit():
    with pytest.raises(UserError, match=r"raised TypeError.* on f line 7"):
        score(rewards(lambda answer: [x + 1 for x in answer], concurrent_rewards=True))
    released = threading.Event()
    with pytest.raises(TransientError, match=r"no result within 0\.1 s"):
        score(rewards(lambda: released.wait(PATIENCE), concurrent_rewards=True, reward_timeout=0.1, reward_retries=0))
    released.set()
