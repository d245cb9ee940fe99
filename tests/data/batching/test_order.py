import threading

import pytest

from jaxrl.data.batching.order import prefetched


@pytest.mark.parametrize("steps", [range(0), range(5, 5), range(3, 4), range(2), range(7, 20)], ids=str)
def test_prefetching_builds_each_step_once_and_in_order_from_where_a_run_resumes(steps):
    built = []
    with prefetched(lambda step: built.append(step) or -step, steps) as batches:
        assert list(batches) == [-step for step in steps]
    assert built == list(steps)


def test_an_error_in_a_later_batch_loses_none_before_it():
    with prefetched(lambda step: 6 // (2 - step), range(9)) as batches:
        assert (next(batches), next(batches)) == (3, 6)
        with pytest.raises(ZeroDivisionError):
            next(batches)


def test_the_next_batch_is_built_unasked_and_leaving_neither_waits_for_it_nor_builds_more():
    started, release, threads = threading.Event(), threading.Event(), []

    def build(step):
        threads.append(threading.current_thread())
        if step == 1:
            started.set()
            release.wait(30)
        return step

    with prefetched(build, range(10**9)) as batches:
        assert next(batches) == 0
        assert started.wait(30)
    assert threads[0].is_alive()
    release.set()
    threads[0].join(30)
    assert len(threads) == 2
    assert not threads[0].is_alive()
