import threading

import pytest

from bmdp_fast._support.threads import thread_map


def test_results_keep_their_order_and_every_thread_works():
    together = threading.Barrier(3, timeout=60)

    def square(item):
        together.wait()
        return item**2

    assert thread_map(square, range(30), 3) == [item**2 for item in range(30)]


@pytest.mark.parametrize("in_caller", [True, False])
def test_an_error_on_any_thread_is_raised_and_ends_the_work(in_caller):
    caller, together, started = threading.get_ident(), threading.Barrier(2, timeout=60), []

    def job(item):
        started.append(item)
        if item < 2:
            together.wait()
        if (threading.get_ident() == caller) == in_caller:
            raise KeyError(item)
        threading.Event().wait(0.001)

    with pytest.raises(KeyError):
        thread_map(job, range(100_000), 2)
    assert len(started) < 100_000
