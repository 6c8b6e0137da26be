"""Calls from several threads leave the process as it was."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import mmd_scale as ms
from mmd_scale.runtime import execution
from mmd_scale.runtime.process import borrowed_settings, ignoring_warnings


def test_fits_in_threads_leave_the_filters_and_the_blas_threads():
    def work(x):
        ms.fit(x, "gamma")
        return ms.fit(pd.DataFrame({"y": x, "k": ["a", "b"] * 300}), "gamma", formula="y ~ k").n

    samples = np.random.default_rng(0).gamma(3, 2, (8, 600))
    work(samples[0])  # some libraries add a filter of their own when they are first imported
    with threadpool_limits(2):  # a fit sets one thread, so one here would hide a leak
        filters, pools = list(warnings.filters), threadpool_info()
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(work, samples)) == [600] * 8
        assert warnings.filters == filters and threadpool_info() == pools
    with pytest.raises(ms.MMDWarning, match="dependent"):
        ms.fit(np.random.default_rng(0).normal(size=2000).cumsum())


def test_one_thread_ignores_no_other_threads_warnings():
    with warnings.catch_warnings(record=True, action="always") as seen, ignoring_warnings():
        warnings.warn("mine", stacklevel=1)
        (thread := threading.Thread(target=warnings.warn, args=["another's"])).start()
        thread.join()
    assert [str(each.message) for each in seen] == ["another's"]


def test_a_filter_that_a_task_leaves_behind_hides_no_later_warning():
    def careless():
        warnings.simplefilter("ignore")
        return 1

    with pytest.warns(UserWarning, match="after the tasks"), borrowed_settings():
        assert execution.map_reduce("careless", careless, [(), ()], sum) == 2
        warnings.warn("after the tasks", stacklevel=1)
