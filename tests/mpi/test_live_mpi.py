"""`fallow mpi` under a real srun, as a user without root, and its summaries in the store."""

import json
import shutil

import pytest
from helpers.launches import MPIS, SETTINGS, prepare, program, until
from helpers.support import FULL, run, run_json, undocumented

import fallow

PMI = {"openmpi": "pmix", "mpich": "pmi2"}


@pytest.fixture(scope="module")
def slurm(plain_slurm, tmp_path_factory):
    prepare(tmp_path_factory.mktemp("mpi"))
    plain_slurm.work = plain_slurm.folder / "mpi"
    plain_slurm.work.mkdir()
    shutil.chown(plain_slurm.work, "slurm")
    for mpi in MPIS:
        shutil.copy(program(mpi, "cases"), plain_slurm.work)
    return plain_slurm


def submit(slurm, mpi, options, case, *limits):
    settings = " ".join(f"{name}={value}" for name, value in SETTINGS.items())
    script = (
        f"id -u > user; {settings} HOME=$PWD FALLOW_CONFIG=/dev/null {slurm.command} mpi {options} -- "
        f"srun --mpi={PMI[mpi]} ./cases.{mpi} {case} >> log 2>&1"
    )
    return slurm.submit(mpi, "-n2", "-N1", "--chdir", str(slurm.work), *limits, script=script)


def test_a_jobs_summary_reaches_job_and_report(slurm, tmp_path):
    store, log = slurm.work / "store", tmp_path / "sacct.txt"

    def import_jobs():
        log.write_bytes(slurm("sacct", "-aXP", "-oJobID,JobIDRaw,User,Partition,State,Submit,Start,End,AllocTRES"))
        run("import", log, "--store", store)

    slurm.wait_for(slurm.submit("other"), ["COMPLETED"])
    import_jobs()
    store.chmod(0o751)
    (store / "fallow-store.json").chmod(0o644)
    (store / "mpi").mkdir()
    (store / "mpi").chmod(0o1777)
    guest = "[ $FALLOW_RANK = 0 ] && id -u > guest && touch ran; while :; do :; done"
    options = {"openmpi": "profile", "mpich": f"reclaim --budget-pct 100 --guest '{guest}'"}
    jobs = {}
    for mpi in MPIS:
        case = "late allreduce 1 60 15000" + " until ran" * (mpi == "mpich")
        jobs[mpi] = submit(slurm, mpi, f"{options[mpi]} --store store --summary {mpi}.json", case)
        slurm.wait_for(jobs[mpi], ["COMPLETED"])
    assert (slurm.work / "user").read_text() == (slurm.work / "guest").read_text() != "0\n"
    import_jobs()

    for mpi, job in jobs.items():
        found = run_json("job", job, store)["mpi"]
        assert found, (slurm.work / "log").read_text()
        (launch,) = found["launches"]
        assert (launch["ranks"], launch["imbalance"], launch["complete"]) == (2, "fixed", True)
        measured = json.loads((slurm.work / f"{mpi}.json").read_text())
        assert 0 < launch["wait_pct"] == pytest.approx(measured["wait_pct"], abs=0.01)
        assert (launch["guest_core_hours"] is None) == (mpi == "openmpi")
    assert "MPI_Allreduce at cases.c:" in " ".join(run("job", jobs["openmpi"], store).stdout.split())
    report = run_json("report", store)["mpi"]
    assert (report["jobs"], undocumented(report)) == (2, set())


@pytest.mark.parametrize("mpi", MPIS if FULL else MPIS[1:])
def test_a_job_that_is_cut_off_leaves_a_partial_profile(slurm, mpi):
    """Slurm ends a job at its time limit as it ends a cancelled one, but the shortest limit is a minute."""
    options = f"reclaim --budget-pct 100 --guest 'touch up-{mpi}; exec sleep 600' --record {mpi}"
    job = submit(slurm, mpi, options, "until never finish", "--time", "1")
    until((slurm.work / f"up-{mpi}").exists)
    until(lambda: fallow.read_mpi_record(slurm.work / mpi).calls > 20)
    times_out = FULL and mpi == "mpich"
    if not times_out:
        slurm("scancel", job)
    until(lambda: not slurm("squeue", "-h", "-j", job).strip(), 180)
    assert slurm("sacct", "-XnP", "-oState", "-j", job).startswith(b"TIMEOUT" if times_out else b"CANCELLED")
    profile = run_json("mpi", "show", slurm.work / mpi)
    assert (profile["complete"], profile["ranks"], profile["job_id"]) == (False, 2, job)
    assert profile["calls"] > 20
