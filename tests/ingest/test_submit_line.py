"""What is taken from sacct's SubmitLine, and that nothing else of it is kept."""

import pytest

from fallow.slurm.sacct import DELIMITER, Query
from fallow.slurm.submit_line import read_submit_line


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("sbatch /home/ann/secret.sh", ""),
        ("/usr/bin/sbatch -p a,b -J secret job.sh", " --partition=a,b"),
        ("sbatch -Hpa,b --partition=c job.sh", ""),
        ("sbatch --hold --partition a,b job.sh", " --partition=a,b"),
        ("sbatch -a 1-100:3%2 job.sh", " --array=%2"),
        ("sbatch --array=1-9 -dafterok:5:6,singleton job.sh", " --dependency=afterok:5:6,singleton"),
        ("sbatch -d $(secret) -p secret/x,y job.sh", ""),
        ("sbatch --exclusive --no-requeue job.sh", " --exclusive --no-requeue"),
        ("sbatch --exclusive=user job.sh", ""),
        ("sbatch --pars --depend=afterok:1 --requeue job.sh", " --dependency=afterok:1 --requeue"),
        ("sbatch --exclude n1 --wra train -p secret,word", ""),
        ("sbatch job.sh -p secret,word --exclusive", ""),
        ("sbatch --wrap train -p secret,word", ""),
        ("sbatch --wrap=train -p secret,word", ""),
        ("srun -u python -p secret,word", " --no-requeue"),
    ],
)
def test_only_slurms_own_options_on_scheduling_are_kept(line, kept):
    found = read_submit_line(line)
    assert found.line() == f"sbatch{kept}" and read_submit_line(found.line()) == found


@pytest.mark.parametrize("line", ["", "(null)", "python submit.py -p a,b"])
def test_another_programs_line_says_nothing(line):
    assert read_submit_line(line) is None


def test_delimiters_and_line_breaks_in_a_command_let_none_of_it_through():
    query = Query(["JobID", "SubmitLine", "JobName"])
    (command,) = query.jobs(["1"])
    delimiter = next(word for word in command if word.startswith("--delimiter=")).partition("=")[2]
    rows = [("JobID", "SubmitLine", "JobName"), ("1", f"sbatch --wrap a{DELIMITER}secret\n2|secret", "x")]
    reply = query.without_commands("".join(delimiter.join((*row, "\n")) for row in rows).encode())
    assert reply.decode().replace(DELIMITER, "|") == "JobID|SubmitLine|JobName|\n1|sbatch|x|\n"
