"""What `fallow mpi profile` measures and says."""

import json
import os
import shutil
import signal
import subprocess

import polars as pl
import pytest
from helpers.launches import MPIS, PROGRAMS, command, descendants, finished, launch, own_figures, summary, under, until
from helpers.support import FULL, refusal, run, run_json, undocumented

import fallow
from fallow.model.errors import FallowError
from fallow.probes.processes import signal_all


def assert_wait_within_5_pct(profile, own, call):
    """The program's own two figures differ only by the call's work, and by any time that its ranks had no core."""
    sites = profile.by_site.filter(function="meet")
    assert f"MPI_{call.title()}" in sites["call"]
    most_s = own.before_last_s if call == "allreduce" else own.in_call_s
    assert 0.95 * own.before_last_s <= sites["wait_s"].sum() <= 1.05 * most_s


def assert_load_balance_is_the_programs(profile, own):
    assert profile.pop.load_balance_pct == pytest.approx(50 * sum(own.outside_s) / max(own.outside_s), abs=3)


@pytest.mark.parametrize("call", ["allreduce", "recv", "wait", *["bcast", "test"] * FULL])
def test_injected_waits_are_measured_and_a_fixed_straggler_is_named(mpi, call, capfd):
    printed, profile = under("profile", launch(mpi, "cases", "late", call, 1, 60, 15000), capfd)
    assert_wait_within_5_pct(profile, own := own_figures(printed), call)
    assert (profile.imbalance, profile.stragglers.ranks) == ("fixed", (1,))
    assert profile.stragglers.p_value < 0.01
    assert_load_balance_is_the_programs(profile, own)
    assert profile.reclaimable_pct > 0.9 * profile.wait_pct
    assert profile.wait_lengths["wait_s"].sum() == pytest.approx(profile.by_rank["wait_s"].sum())
    long = profile.wait_lengths.filter(pl.col("from_s") >= 0.01, pl.col("waits") > 0)
    assert long["waits"].sum() >= own.steps / 2
    assert (long["wait_s"] / long["waits"]).is_between(long["from_s"], long["to_s"]).all()


@pytest.mark.full
def test_on_crowded_cores_a_rank_that_only_waits_is_credited_with_no_work(capfd):
    cores = sorted(os.sched_getaffinity(0))[:2]
    crowd = [subprocess.Popen(["taskset", "-c", str(core), "sh", "-c", "while :; do :; done"]) for core in cores * 2]
    try:
        printed, profile = under("profile", launch("openmpi", "cases", "late", "allreduce", 1, 60, 15000), capfd)
    finally:
        for process in crowd:
            process.kill()
            process.wait()
    assert_load_balance_is_the_programs(profile, own_figures(printed))


def test_one_stall_does_not_hide_a_fixed_straggler(capfd):
    """Rank 1 comes out of MPI_Init late, as it may on a cold or busy machine."""
    printed, profile = under("profile", launch("mpich", "cases", "late", "recv", 1, 60, 15000, "stall", 500000), capfd)
    assert_wait_within_5_pct(profile, own_figures(printed), "recv")
    assert (profile.imbalance, profile.stragglers.ranks) == ("fixed", (1,))
    assert profile.stragglers.p_value < 0.01


def test_a_moving_straggler_is_seen_although_the_totals_balance(mpi, capfd):
    printed, profile = under("profile", launch(mpi, "cases", "late", "allreduce", "moving", 150, 6000), capfd)
    assert_wait_within_5_pct(profile, own := own_figures(printed), "allreduce")
    assert profile.imbalance == "moving"
    assert_load_balance_is_the_programs(profile, own)
    assert profile.pop.serialisation_pct < 70
    site = profile.by_site.row(0, named=True)
    assert "the late line" in (PROGRAMS / "cases.c").read_text().splitlines()[site["line"] - 1]
    assert set(profile.synchronisations["last_rank"]) == {0, 1}
    cells = [cell for row in profile.heat_map.wait_pct for cell in row if cell is not None]
    assert sum(cells) / len(cells) == pytest.approx(profile.wait_pct, rel=0.1)


def test_large_messages_are_transfer(mpi, capfd):
    _, profile = under("profile", launch(mpi, "cases", "bulk"), capfd)
    # 8 MiB at more than 40 GB a second would be faster than memory.
    assert profile.by_call.filter(call="MPI_Sendrecv")["transfer_s"].item() > 80 * 2**23 / 40e9


def test_ranks_that_share_a_core_are_warned_of(capfd):
    words = ["taskset", "-c", str(min(os.sched_getaffinity(0))), *launch("mpich", "cases", "many", 20)]
    assert "had to queue for a core" in str(under("profile", words, capfd)[1].notices)


def test_a_record_does_not_grow_with_the_run(tmp_path):
    sizes = []
    for calls in (20_000, 400_000):
        options = fallow.MpiOptions(record=tmp_path / str(calls))
        profile = fallow.profile_mpi(launch("openmpi", "cases", "many", calls), options)
        assert profile.calls == 2 * calls + 2
        sizes += [path.stat().st_size for path in options.record.glob("launch-*/*.rank")]
    assert len(sizes) == 4
    assert max(sizes) < 150_000


def test_the_command_passes_on_output_and_status_and_writes_what_is_documented(mpi, tmp_path):
    options = ("--summary", "summary.json", "--out", "page.html", "--record", "kept")
    out, err = finished("profile", *options, "--", *launch(mpi, "cases", "late", "allreduce", 1, 20, 9000))
    assert own_figures(out).steps == 20
    assert "Imbalance: fixed. The others keep waiting for rank 1." in err
    written = summary(tmp_path)
    assert undocumented(written) == set()
    assert written["imbalance"] == "fixed"
    assert run_json("mpi", "show", "kept")["wait_pct"] == pytest.approx(written["wait_pct"])
    assert run("mpi", "show", "kept", "--format", "csv").stdout.startswith("call,site,")
    assert "heat-map" in (tmp_path / "page.html").read_text()
    finished("profile", "--quiet", "--", *launch(mpi, "cases", "status"), status=5)


def test_a_killed_job_leaves_a_partial_profile(tmp_path):
    (tmp_path / "now").touch()
    words = launch("mpich", "cases", "until", "now", "hang")
    process = command("profile", "--", *words)

    def hung():
        try:
            found = fallow.read_mpi_record()
        except FallowError:
            return None
        return found if list(found.command) == words and "rank 0 in MPI_Barrier" in str(found.notices) else None

    try:
        assert "had not returned" in str(until(hung).notices)
    finally:
        # As Slurm does when a job outlasts its grace.
        process.kill()
        signal_all(descendants(tmp_path), signal.SIGKILL)
        process.communicate()
    left = run_json("mpi", "show")
    assert (left["complete"], left["exit_status"]) == (False, None)
    # The ranks' last writes may be far apart, so the hang is no fixed share of their time.
    waiting = left["by_rank"][0]
    assert waiting["wait_s"] >= 1
    time_s = sum(rank["run_s"] for rank in left["by_rank"])
    assert left["wait_pct"] >= 99.9 * waiting["wait_s"] / time_s
    assert "partial" in left["warnings"][0]


def test_the_wrong_mpi_is_named_and_the_program_runs_unharmed(mpi):
    other = MPIS[1 - MPIS.index(mpi)]
    out, err = finished("reclaim", "--mpicc", f"mpicc.{other}", "--", *launch(mpi, "mpi_f08" if FULL else "c"))
    assert out == "54\n"
    assert f"wrong MPI: the program uses {'MPICH' if mpi == 'mpich' else 'Open MPI'}" in err


def test_no_compiler_is_named(tmp_path, monkeypatch):
    assert "nocc was not found" in refusal("mpi", "profile", "--mpicc", "nocc", "--", "true")
    assert "not an MPI compiler wrapper" in refusal("mpi", "profile", "--mpicc", "gcc", "--", "true")
    wrapper = shutil.which("mpicc.openmpi")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(fallow.InputError, match="no MPI compiler was found"):
        fallow.profile_mpi(["/bin/true"])
    monkeypatch.setenv("FALLOW_MPI_CACHE", str(tmp_path))
    with pytest.raises(fallow.InputError, match=r"there is no C compiler: .* needs gcc"):
        fallow.profile_mpi(["/bin/true"], fallow.MpiOptions(mpicc=wrapper))


def test_no_calls_seen_names_a_static_binary(tmp_path):
    subprocess.run(["gcc", "-static", "-xc", "-", "-o", "static"], input=b"int main(void) { return 0; }", check=True)
    with pytest.raises(FallowError, match=r"\./static is a static binary"):
        fallow.profile_mpi(["mpirun.mpich", "-n", "1", "./static"])
    with pytest.raises(FallowError, match="may not call MPI_Init"):
        # It reads its input to the end. MPICH's launcher can fail if a rank ends before that input has reached it.
        fallow.profile_mpi(["mpirun.mpich", "-n", "1", "cat"])


def test_a_script_of_several_launches_gives_the_longest(capfd):
    short, long = (" ".join(launch("mpich", "cases", "late", "recv", 0, steps, 9000)) for steps in (1, 40))
    printed, profile = under("profile", ["sh", "-c", f"{short}; {long}; {short}"], capfd)
    longest = max(map(own_figures, printed.splitlines()), key=lambda own: own.in_call_s + sum(own.outside_s))
    assert profile.by_call.filter(call="MPI_Recv")["calls"].item() == longest.steps
    assert "made 3 MPI launches" in profile.notices[-1].text


def test_a_damaged_record_is_left_out_or_refused(tmp_path):
    fallow.profile_mpi(launch("mpich", "c"), fallow.MpiOptions(record=tmp_path / "kept"))
    path = next(tmp_path.glob("kept/launch-*/1.rank"))
    whole = path.read_bytes()
    for damaged in (b"", whole[:100], whole[:-1], whole[:32] + b"\xff" * (len(whole) - 32), whole[:16] + whole[24:]):
        path.write_bytes(damaged)
        assert "Only 1 of 2 ranks" in run_json("mpi", "show", "kept")["warnings"][0]
    facts = tmp_path / "kept/fallow-mpi.json"
    facts.write_text(json.dumps(json.loads(facts.read_text()) | {"format_version": 2}))
    assert "newer Fallow" in refusal("mpi", "show", "kept")
    assert "not a record" in refusal("mpi", "show", tmp_path)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ("--guest x --tasks y", "not both"),
        ("--budget-pct 0", "from 0.1 to 100"),
        ("--budget-pct nan", "from 0.1 to 100"),
        ("--budget-pct much", "not a percentage"),
        ("--strategy sleep --budget-pct 3", "keeps to no budget"),
        ("--spin 5us", "need --strategy sleep"),
        ("--strategy sleep --nap 50", "give a unit"),
        ("--tasks missing.txt", "missing.txt"),
        ("--retry-failed", "needs --tasks"),
        ("--record /", "is not empty"),
        ("--out same --summary same", "two outputs"),
        ("--store .", "store"),
    ],
)
def test_bad_options_are_refused_before_the_launch(options, problem, tmp_path):
    assert problem in refusal("mpi", "reclaim", "--mpicc", "mpicc.mpich", *options.split(), "--", "touch", "ran")
    assert not (tmp_path / "ran").exists()
