"""Where ranks sleep, which cores they offer, and where they must stay awake."""

import os

import pytest
from helpers.launches import launch, own_figures, plain, under
from helpers.support import FULL

BARE = {"test", "checked", "testall", "iprobe"}
LATE = {"reduce": 1, "gather": 0, "gatherv": 1, "scatterv": 1, "alltoallv": 1, "scan": 0, "exscan": 0}


@pytest.mark.parametrize("build", ["-O0", "-O2", "-fno-plt"] if FULL else ["-O2"])
def test_only_a_loop_that_does_nothing_but_test_is_slept_through(mpi, build, capfd):
    _, profile = under("adaptive", launch(mpi, f"loops {build}"), capfd)
    tests = profile.by_site.filter(profile.by_site["call"].str.contains("Test|Iprobe"))
    calls = dict(tests["function", "calls"].rows())
    # A bare loop ends inside one of its first few hundred tests. The others go round for as long as they wait.
    assert len(calls) == 12 and {name for name, count in calls.items() if count < 5000} == BARE
    # They wait for 0.48 s, of which a closed block can take 0.3 s.
    assert profile.reclaimed.slept_s > 0.08
    assert "may do more than test" in str(profile.notices)


@pytest.mark.parametrize("build", ["-O0", "-O2"] if FULL else ["-O2"])
def test_a_bare_loop_in_fortran_is_slept_through(mpi, build, capfd):
    _, profile = under("adaptive", launch(mpi, f"Fortran loops {build}"), capfd)
    assert profile.reclaimed.slept_s > 0.5 and profile.reclaimable_pct > 0.9 * profile.wait_pct


@pytest.mark.parametrize(
    ("mpi", "call"),
    [(mpi, call) for nth, mpi in enumerate(("openmpi", "mpich")) for call in list(LATE)[nth * (not FULL) :: 2 - FULL]],
)
def test_a_rank_sleeps_for_those_whose_data_it_needs(mpi, call, capfd):
    printed, profile = under("adaptive", launch(mpi, "cases", "late", call, LATE[call], 8, 40_000), capfd)
    waited_s = own_figures(printed).before_last_s
    assert profile.reclaimed.slept_s > 0.6 * waited_s
    assert profile.reclaimable_pct / 100 * profile.core_hours * 3600 > 0.9 * waited_s


def test_a_sleeping_root_holds_up_no_rank_that_could_leave(mpi, capfd, monkeypatch):
    # On a loaded machine, a poll that yields its core looks like one that moves data.
    monkeypatch.setenv("OMPI_MCA_mpi_yield_when_idle", "0")
    words = launch(mpi, "cases", "served", ranks=3, limit_s=30)
    printed, profile = under("adaptive", words, capfd)
    assert printed == plain(words) == "passed\n"
    # The root and rank 2 each wait for 0.5 s.
    assert profile.reclaimed.slept_s > 0.7


def test_a_rank_that_is_not_bound_is_left_so(mpi, capfd):
    printed, profile = under("adaptive", launch(mpi, "cases", "unbound", options=("--bind-to", "none")), capfd)
    assert printed.count("same") == 2 and profile.reclaimed.sleeps and profile.cores == 2


def test_a_hybrid_rank_whose_threads_all_wait_offers_all_its_cores(mpi, capfd, tmp_path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    words = launch(mpi, "cases", "hybrid", "enough", ranks=1, options=("--bind-to", "none"), limit_s=400)
    # Each task ends only when the other has begun.
    task = "grep Cpus_allowed_list /proc/self/status > {0}; until [ -s {1} ]; do sleep 0.05; done; touch enough\n"
    (tmp_path / "tasks.txt").write_text(task.format("a", "b") + task.format("b", "a"))
    _, profile = under("adaptive", words, capfd, tasks="tasks.txt")
    cores = {(tmp_path / name).read_text().split()[1] for name in "ab"}
    assert profile.cores == 2 and len(cores) == 2 and all(map(str.isdecimal, cores))
    assert "No guest started" not in str(profile.notices)

    (tmp_path / "enough").unlink()
    under("adaptive", words, capfd, guest="until [ $(nproc) = 2 ]; do sleep 0.05; done; touch enough")


@pytest.mark.parametrize("mode", ["profile", "adaptive"])
def test_mpich_over_tcp_does_not_hang_in_finalize(mode, capfd, monkeypatch):
    """Without Fallow, this program nearly always hangs."""
    monkeypatch.setenv("UCX_TLS", "tcp,self")
    for _ in range(10 if FULL else 1):
        under(mode, launch("mpich", "cases", "last", ranks=4, limit_s=30), capfd)
