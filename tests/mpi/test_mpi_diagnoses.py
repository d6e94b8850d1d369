"""Ordinary programs that are easy to misjudge."""

import re
import signal

import pytest
from helpers.launches import PROGRAMS, command, descendants, launch, plain, under, until
from helpers.support import FULL, run, run_json, undocumented

import fallow
from fallow.mpi.call_sites import short_name
from fallow.probes.processes import signal_all
from fallow.report.mpi.summary import mpi_summary

LINES = """
import time
from mpi4py import MPI

world = MPI.COMM_WORLD
for _ in range(5):
    time.sleep(0.1 * world.rank)
    world.Barrier()
    world.Barrier()
"""
BETWEEN_TESTS = """
import time
from mpi4py import MPI

world = MPI.COMM_WORLD
if world.rank:
    while not world.iprobe():
        sum(range(50_000))
    world.recv()
else:
    time.sleep(1)
    world.send(0, 1)
"""


def test_a_pool_that_polls_and_naps_is_waiting(python, capfd):
    printed, profile = under("profile", python(3, "-m", "mpi4py.futures", PROGRAMS / "idle_pool.py"), capfd)
    # The master and one worker wait for the 4 s of the other's task.
    waits = sorted(profile.by_rank["wait_s"])
    assert printed == "[4, 0.01]\n" and waits[1] > 3.3 and waits[0] < waits[1] - 3
    assert profile.wait_pct == pytest.approx(65, abs=20) and profile.pop.parallel_pct < 60


def test_work_between_tests_is_no_waiting(python, capfd, tmp_path):
    (tmp_path / "work.py").write_text(BETWEEN_TESTS)
    calls = under("profile", python(2, "work.py"), capfd)[1].by_call
    assert (
        calls.filter(call="MPI_Iprobe")["calls"].item() > 20 and calls.filter(call="MPI_Iprobe")["wait_s"].item() < 0.1
    )


@pytest.mark.parametrize(("mpi", "steps"), [("openmpi", 20), ("mpich", 1), *[("openmpi", 1), ("mpich", 20)] * FULL])
def test_a_rank_whose_other_thread_computes_has_nothing_to_reclaim(mpi, steps, capfd):
    profile = under("profile", launch(mpi, "overlap", steps), capfd)[1]
    in_recv_s = profile.by_call.filter(call="MPI_Recv")["wait_s"].item()
    assert in_recv_s > 1 and profile.reclaimable_pct / 100 * profile.core_hours * 3600 < 0.1 * in_recv_s
    assert "others of its rank compute" in str(profile.notices)
    guest = under("adaptive", launch(mpi, "overlap", steps), capfd, guest="while :; do :; done")[1].reclaimed
    assert guest.slept_s > 1 and guest.slept_alone_s > 0.9 * guest.slept_s and guest.guest_cpu_s < 0.3


def hung(words, tmp_path):
    process = command("profile", "--record=kept", "--", *words)

    def is_stuck():
        try:
            return fallow.read_mpi_record("kept").stuck.height
        except fallow.FallowError:
            return False

    try:
        until(is_stuck)
    finally:
        process.kill()
        signal_all(descendants(tmp_path), signal.SIGKILL)
        process.communicate()
    return run_json("mpi", "show", "kept")


def test_ranks_that_are_stuck_are_reported_first_each_with_its_call(mpi, tmp_path):
    found, shown = hung(launch(mpi, "deadlock"), tmp_path), " ".join(run("mpi", "show", "kept").stdout.split())
    assert [(row["rank"], row["call"], row["site"]) for row in found["stuck"]] == [
        (0, "MPI_Recv", "deadlock.c:5"),
        (1, "MPI_Barrier", "deadlock.c:5"),
    ]
    assert (
        shown.index("Stuck") < shown.index("calls waiting")
        and "rank 0 in MPI_Recv at deadlock.c:5" in shown
        and not undocumented(found)
    )
    assert "reclaim" not in shown and "Who is late" not in shown
    assert max(rank["wait_s"] for rank in found["by_rank"]) < min(row["stuck_s"] for row in found["stuck"])


@pytest.mark.parametrize(("case", "call"), [("tests_for_ever", "MPI_Test"), ("two_barriers", "MPI_Barrier")])
def test_ranks_in_the_same_call_can_be_stuck_too(case, call, tmp_path):
    assert [row["call"] for row in hung(launch("mpich", "cases", case), tmp_path)["stuck"]] == [call, call]


def test_calls_through_mpi4py_have_their_lines(python, capfd, tmp_path):
    (tmp_path / "solver.py").write_text(LINES)
    sites = under("profile", python(2, "solver.py"), capfd)[1].by_site.filter(call="MPI_Barrier")
    assert sites["site", "calls"].rows() == [("solver.py:8", 10), ("solver.py:9", 10)]


@pytest.mark.parametrize(
    ("function", "short"),
    [
        (
            "void miniFE::cg_solve<miniFE::CSRMatrix<double, int>, Op<V> >(miniFE::CSRMatrix<double, int>&, int)",
            "miniFE::cg_solve",
        ),
        ("std::vector<int, std::allocator<int> > gmx::(anonymous namespace)::gather<int>(int) const", "gmx::gather"),
        ("Halo<3>::operator()(int) [clone .isra.0]", "Halo::operator"),
        ("run(std::function<void (int)>)", "run"),
        ("__solver_MOD_step", "__solver_MOD_step"),
        ("", ""),
    ],
)
def test_names_of_cpp_are_shortened(function, short):
    assert short_name(function) == short


def test_show_lists_the_tasks(tmp_path):
    (tmp_path / "tasks.txt").write_text("true\nexit 3\n")
    words = launch("mpich", "cases", "late", "allreduce", "moving", 40, 50_000)
    command("reclaim", "--record=kept", "--tasks=tasks.txt", "--budget-pct=100", "--", *words).communicate(timeout=150)
    tasks = run_json("mpi", "show", "kept")["reclaimed"]["tasks"]
    assert [task["command"] for task in tasks] == ["true", "exit 3"] and "exit 3" in run("mpi", "show", "kept").stdout


def test_doctor_checks_the_library(monkeypatch):
    def status():
        (check,) = (check for check in fallow.check_machine().checks if check.area == "mpi")
        return check.status

    assert status() == "works"
    monkeypatch.setenv("FALLOW_MPI_CFLAGS", "--no-such-flag")
    assert status() == "problem"
    monkeypatch.setenv("MPICC", "absent")
    assert status() == "absent"


def test_a_site_in_a_stripped_library_is_told_by_its_caller(capfd, tmp_path):
    (tmp_path / "solver.c").write_text(
        "#include <mpi.h>\nstatic void meet(void) { MPI_Barrier(MPI_COMM_WORLD); }\nvoid solve(void) { meet(); }\n"
    )
    (tmp_path / "main.c").write_text(
        "#include <mpi.h>\nvoid solve(void);\nint main() { MPI_Init(0, 0), solve(), MPI_Finalize(); }"
    )
    plain(["mpicc.mpich", "-O0", "-s", "-shared", "-fPIC", "solver.c", "-o", "libsolver.so"])
    plain(["mpicc.mpich", "main.c", tmp_path / "libsolver.so", "-o", "main"])
    profile = under("profile", ["timeout", "60", "mpirun.mpich", "-n", "2", "./main"], capfd)[1]
    assert re.search(r"libsolver\.so\+0x[0-9a-f]+ under solve\n", mpi_summary(profile))
