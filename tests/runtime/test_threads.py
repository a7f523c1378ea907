"""A user's limits on threads hold."""

import threading
import time

import dask
import numpy as np  # noqa: F401 (it loads BLAS)
import pytest
from dask.delayed import delayed
from threadpoolctl import threadpool_info, threadpool_limits

from actstore.background import thread_limit, usable_cores
from actstore.runtime.executor import Executor


def threads_in_use(tasks):
    """The threads that run the tasks, times those that BLAS may start in each."""

    def task(_):
        time.sleep(0.02)
        return threading.get_ident(), max(one["num_threads"] for one in threadpool_info() if one["user_api"] == "blas")

    leaves = [delayed(task)(number) for number in range(tasks)]
    threads, blas = zip(*Executor().compute(leaves, leaves, label="", check=lambda: None), strict=True)
    return len(set(threads)), max(blas)


@pytest.mark.parametrize("tasks", [1, 6])
def test_a_scan_keeps_to_the_environment_and_to_threadpoolctl(tasks, monkeypatch):
    with threadpool_limits(1):
        assert threads_in_use(tasks) == (1, 1)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert threads_in_use(tasks) == (1, 1)
    assert usable_cores() == 1


def test_a_scan_keeps_to_dasks_setting():
    with dask.config.set(num_workers=1):
        assert threads_in_use(6)[0] == 1


def test_the_lowest_limit_counts_and_nonsense_is_none():
    assert thread_limit({"OMP_NUM_THREADS": "4,2", "MKL_NUM_THREADS": "3"}) == 3
    assert thread_limit({"OMP_NUM_THREADS": "", "MKL_NUM_THREADS": "0", "OPENBLAS_NUM_THREADS": "many"}) is None
