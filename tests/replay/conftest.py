import csv

import pytest
from helpers.hand_cases import MINUTE, NODE
from helpers.support import T0, run_json, write_sacct


@pytest.fixture
def starts(tmp_path):
    def replay(rows, conf=NODE, *listings, options=()):
        """Each counted job's last start, in minutes. `runs` has the job, start and end of every run."""
        (tmp_path / "slurm.conf").write_text(conf)
        arguments = [write_sacct(tmp_path / "log", rows), *options, "--cluster", tmp_path / "slurm.conf"]
        for nth, listing in enumerate(listings):
            (tmp_path / f"listing{nth}").write_text(listing)
            arguments += ["--slurm-config", tmp_path / f"listing{nth}"]
        replay.result = run_json("simulate", *arguments, "--policy", "slurm", "--schedule", tmp_path / "out.csv")
        with (tmp_path / "out.csv").open() as schedule:
            replay.runs = [
                (int(own) if own.isdecimal() else own, *((int(time) - T0) / MINUTE for time in times))
                for own, _, *times in list(csv.reader(schedule))[1:]
            ]
        return {own: start for own, start, _ in replay.runs}

    return replay
