"""Heavy work is stopped at its limits, and can be cancelled, while other work goes on."""

import os
import threading
import time
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from helpers.monitors import until

from fallow import FallowError, Filter
from fallow.portal.child import Child, Limits
from fallow.portal.errors import BusyError
from fallow.portal.present import Present
from fallow.portal.tasks import MOST_OPEN, Task, Tasks
from fallow.portal.workers import Workers
from fallow.present.gpus import GpuNow
from fallow.present.snapshot import snapshot_of

AMPLE = Limits(300, 4096)


@pytest.mark.parametrize(
    ("work", "limits", "cause"),
    [
        (partial(time.sleep, 600), Limits(1, 4096), "limit of 1 s"),
        (partial(exec, "import time; held = b'x' * 2**28; time.sleep(600)"), Limits(300, 200), "200 MiB of memory"),
        (partial(os._exit, 1), AMPLE, "ended early"),
    ],
)
def test_a_child_that_fails_is_replaced(work, limits, cause):
    child = Child()
    with pytest.raises(FallowError, match=cause):
        child.call(work, limits)
    assert child.call(partial(sum, [1, 2]), AMPLE) == 3
    child.close()


def test_one_users_heavy_requests_leave_a_worker_for_others():
    (workers := Workers()).start(os.getpid)

    def heavy():
        with pytest.raises(FallowError):
            workers.call("ann", partial(time.sleep, 600))

    for thread in (threads := [threading.Thread(target=heavy) for _ in range(3)]):
        thread.start()
    time.sleep(0.5)
    assert workers.call("bob", partial(sum, [1, 2])) == 3 and all(thread.is_alive() for thread in threads)
    workers.close()
    for thread in threads:
        thread.join()


def test_tasks_take_turns_show_progress_and_can_be_cancelled(tmp_path):
    tasks = Tasks(tmp_path, AMPLE)
    slow = partial(
        exec, "import time, fallow.model.progress as p; p.report_progress('Replaying', 0.25); time.sleep(600)"
    )
    first, *rest = (tasks.submit(Task("whatif", "op", Filter()), slow) for _ in range(MOST_OPEN))
    until(lambda: (first.step, first.done_pct) == ("Replaying", 25))
    with pytest.raises(BusyError):
        tasks.submit(Task("whatif", "op", Filter()), slow)
    assert [task.state for task in rest] == ["waiting"] * (MOST_OPEN - 1)
    for task in (*rest, first):
        tasks.cancel(task)
    last = tasks.submit(Task("whatif", "op", Filter()), os.getpid)
    until(lambda: last.state == "done")
    assert {task.state for task in (first, *rest)} == {"cancelled"}


def test_a_task_over_its_limit_says_which_setting_to_raise(tmp_path):
    task = Tasks(tmp_path, Limits(1, 4096)).submit(Task("report", "op", Filter()), partial(time.sleep, 600))
    until(lambda: task.state == "failed")
    assert "task_time" in task.error


def test_when_the_portal_stops_reading_states_nothing_stays_idle():
    now = datetime.now(UTC)
    present = Present(snapshot_of(now, "cluster", [GpuNow("g1", 0, "a100", "idle", 99)]))
    assert [present.at(now + timedelta(seconds=late)).snapshot.gpus[0].status for late in (59, 61)] == [
        "idle",
        "silent",
    ]
