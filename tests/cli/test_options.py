"""A flag means one thing in every command, and the shell completes it."""

import os
import subprocess
import sys
from collections import defaultdict

import pytest
from helpers.support import CAPTURES, COMMANDS, refusal, run, run_json

LOG = CAPTURES / "slurm-24.11/sacct-P.txt"
# As bash does at a tab: the function that `complete` names gets the line's words, and leaves its answers in COMPREPLY.
COMPLETE = r"""
fallow --install-completion >&2 && source ~/.bashrc || exit
function=$(complete -p fallow | sed 's/.*-F \([^ ]*\).*/\1/')
for line; do
  read -ra COMP_WORDS <<<"fallow $line"
  [[ $line == *' ' || ! $line ]] && COMP_WORDS+=('')
  COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
  $function fallow
  printf '%s|' "${COMPREPLY[@]}"; echo
done
"""


def test_bash_completes_one_word_at_a_time(tmp_path):
    expected = {
        "": sorted({name.split()[0] for name in COMMANDS}),
        "mpi ": ["profile", "reclaim", "show"],
        "mpi profile --mp": ["--mpicc"],
        "price m": ["march.zip", "measure"],
        "price --sp": ["--speedup"],
        "price measure --rep": ["--repeats"],
        "jobs --format j": ["json"],
        # With no answer, bash offers files.
        "pack s": [""],
        "pack ../s": [""],
        "pack sweep.txt --lo": ["--logs"],
    }
    (tmp_path / "march.zip").touch()
    (tmp_path / "fallow").write_text(f'#!/bin/sh\nexec {sys.executable} -m fallow "$@"\n')
    (tmp_path / "fallow").chmod(0o755)
    environment = os.environ | {"HOME": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    shell = ["bash", "-c", COMPLETE, "bash", *expected]
    done = subprocess.run(shell, env=environment, cwd=tmp_path, capture_output=True, text=True, check=True)
    answers = [sorted(line.split("|")[:-1]) for line in done.stdout.splitlines()]
    assert dict(zip(expected, answers, strict=True)) == expected


def test_a_flag_takes_the_same_kind_of_value_everywhere():
    kinds = defaultdict(set)
    for option in (option for command in COMMANDS.values() for option in command.params):
        kinds[option.opts[0]].add("PATH" if (option.metavar or "").startswith(("FILE", "DIR")) else option.metavar)
    # `--against` names what is compared with: a job for `job`, and a core or a node for `price`.
    assert {flag: found for flag, found in kinds.items() if len(found) > 1} == {"--against": {"ID", None}}
    assert {flag for flag in kinds if flag.endswith("-pct")} == {flag for flag in kinds if "PERCENT" in kinds[flag]}
    assert {flag for flag in kinds if "TIME" in kinds[flag]} <= {"--since", "--until", "--compare"}


def test_a_percentage_may_have_its_sign():
    def rate(*options):
        return run_json("price", "--speedup", 30, *options)["su_per_gpu_hour"]

    assert (
        rate("--scarcity-pct", "50%", "--adoption-pct", "20%") == rate("--scarcity-pct=50", "--adoption-pct=20") == 36
    )
    assert "--scarcity-pct: 'much' is not a percentage" in refusal("price", "--scarcity-pct", "much")
    assert "percent, not 101" in refusal("simulate", LOG, "--share", "shards", "--share-nodes-pct", "101%")
    assert "whole number" in refusal("simulate", LOG, "--share", "shards", "--share-nodes-pct", "2.5")


@pytest.mark.parametrize("command", ["jobs", "simulate", "predict", "price"])
def test_a_store_is_a_source_by_its_flag_too(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    run("import", LOG, "--store", "store")
    assert run(command, "--store", "store").stdout == run(command, "store").stdout
