"""The manual: its links lead somewhere, its commands run, and its reference leaves nothing out."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import msgspec
import pytest
import typer
from helpers import launches
from helpers.mail_server import mail_server
from helpers.priced_log import CONF, DAY, WEIGHTS, site_log
from helpers.standin.gpus import HOPPER, SUMS, Gpus
from helpers.standin.stores import fill, gpu, recording
from helpers.support import COMMANDS, FULL, ROOT, T0, run, write_sacct
from helpers.sweeps import work

import fallow
from fallow.cli import app
from fallow.config import Settings
from fallow.model.jobs.table import SCHEMA
from fallow.slurm.sacct import SAVE_COMMAND

PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
CLI = typer.main.get_command(app)
BLOCK = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```$")
NOW = int(time.time())
# Commands that match are only parsed.
NOT_RUN = {
    "the daemon needs a node to itself": r"^monitor (?!.*--write-setup)",
    "it runs until it is stopped": r"^serve (?!.*--write-setup)",
    "it needs other machines": r"(?<!--url https)://|--scheduler|--slurm-workers|-- srun",
    "it needs a public log": r"\.swf",
}
if not FULL:
    NOT_RUN["it is slow, and other tests run its like"] = (
        r"^(demo|capacity|pack calibrate|mpi profile|watch --out|report .*--(compare|anonymize|cluster))"
    )
    has_mpi = all(shutil.which(f"{tool}.{mpi}") for tool in ("mpirun", "mpif90") for mpi in launches.MPIS)
    if not has_mpi and not os.environ.get("FALLOW_TEST_NO_SKIPS"):
        NOT_RUN["MPI is not installed"] = r"^mpi"
# These handle signals, start from the process's first environment, or ask which shell they are in.
OWN_PROCESS = ("watch", "pack", "mpi", "--install-completion")
WRITTEN = ("--out", "--bills", "--ledger", "--record", "--summary", "--schedule", "--write-setup")


def blocks(text, language):
    return [body for kind, body in BLOCK.findall(text) if kind == language]


def commands(text):
    """The arguments of each `fallow` in a shell block: also after srun, exec, cron's times or &&."""
    found = []
    for line in "".join(blocks(text, "sh") + blocks(text, "")).replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        for part in re.split(r"\0(?:&&|\|\||[;|])\0", "\0".join(lexer)):
            if call := re.match(r"(?:(?:srun|exec|\w+=[^\0]*|[\d*/]+)\0)*(?:[^\0]*/bin/)?fallow\0([^<>]*)", part):
                found.append(call[1].rstrip("\0").split("\0"))
    return found


def flags_of(command):
    return {flag for option in command.params for flag in (*option.opts, *option.secondary_opts) if flag[0] == "-"}


def parse(words):
    length = 2 if " ".join(words[:2]) in COMMANDS else 1
    name = " ".join(words[:length])
    COMMANDS[name].make_context(name, words[length:])


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The files that the docs name, for a generated cluster whose last 10 days end now, and stand-ins for its Slurm."""
    folder = tmp_path_factory.mktemp("site")
    rows = site_log((0.8, 0.7, 0.4), at=NOW - T0 - 10 * DAY - DAY // 4)
    rows = [row | {"JobID": number} for number, row in enumerate(rows, 1234)]
    log = write_sacct(folder / "jobs.txt", rows)
    gres = {"a1": "gpu:a100:4", "a2": "gpu:a100:4", "v1": "gpu:v100:4", "c1": "(null)", "c2": "(null)"}
    nodes = "".join(
        f"NodeName={name} CPUTot=32 RealMemory=256000 Gres={held} Partitions={'cpu' if name[0] == 'c' else 'gpu'}\n"
        for name, held in gres.items()
    )
    texts = {
        "nodes.txt": nodes,
        "partitions.txt": f"PartitionName=gpu Nodes=a[1-2],v1 TRESBillingWeights={WEIGHTS}\n",
        "slurm.conf": CONF,
        "slurm.conf.before": CONF,
        "train.py": "",
        "sweep.txt": "python train.py --seed 1\npython train.py --seed 2\n",
        "analyses.txt": "true\n",
        "typical.txt": f"{work('a', work=2.5)}\n{work('b', work=2.5)}\n",
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    for name in ("bin", "etc/slurm"):
        (folder / name).mkdir(parents=True)
    scripts = {
        "md": "sleep 0.01",
        "bin/fallow": f'exec {sys.executable} -m fallow "$@"',
        "bin/python": f'exec {sys.executable} -S "$@"',
        "bin/sacct": f'case "$*" in --helpformat) echo {" ".join(rows[0])};; *-n) ;; *) cat {log};; esac',
        "bin/scontrol": f'case "$*" in *nodes | *partitions) cat {folder}/$3.txt;; esac',
        "bin/sacctmgr": "",
        "bin/squeue": "",
        "bin/scancel": "exit 1",
    }
    for name, text in scripts.items():
        script(folder / name, text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{folder / 'bin'}:{os.environ['PATH']}")
        fallow.collect_history(folder / "history.zip")
    fallow.import_history(folder / "history.zip", store=folder / "shared/fallow")
    fill(folder / "shared/fallow", recording(1234, 0, 60, [gpu(0)], node="a1", origin=rows[0]["Start"]))
    return folder


@pytest.fixture
def here(site, tmp_path, monkeypatch):
    """A copy of the site, as the working folder, the home folder and the root of the docs' absolute paths."""
    shutil.copytree(site, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("SLURM", "CUDA"))]:
        monkeypatch.delenv(name)
    variables = Gpus(tmp_path / "card", "empty", features=HOPPER | SUMS).variables
    for name, value in (variables | {"HOME": str(tmp_path), "PATH": f"{site / 'bin'}:{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, value)
    return tmp_path


def localised(words, folder):
    """The docs' paths, dates, users and sizes become those of the small site."""
    text = shlex.join(words).replace("$USER", "u1").replace("mpirun -n 64", "mpirun.openmpi -n 2")
    text = re.sub(r"\d{4}-\d\d-\d\d", time.strftime("%Y-%m-%d", time.gmtime(NOW - 5 * DAY)), text)
    return [f"{folder}{word}" if word.startswith("/") else word for word in shlex.split(text)]


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if commands(text)])
def test_a_pages_commands_run_in_order(page, here, monkeypatch, tmp_path_factory):
    with ExitStack() as cleanup:
        for settings in (text for text in blocks(PAGES[page], "toml") if "[[" not in text):
            if "[notify]" in settings:
                server = f'smtp_host = "127.0.0.1"\nsmtp_port = {cleanup.enter_context(mail_server()).port}'
                settings = settings.replace("[notify]", f"[notify]\n{server}")
            (here / "config.toml").write_text(settings.replace('"/', f'"{here}/'))
            monkeypatch.setenv("FALLOW_CONFIG", str(here / "config.toml"))
        for words in commands(PAGES[page]):
            if any(re.search(pattern, " ".join(words)) for pattern in NOT_RUN.values()):
                parse(words)
                continue
            assert "--send" not in words or (here / "config.toml").exists(), "mail must go to the test's own server"
            words = localised(words, here)
            outputs = [Path(path) for flag, path in pairwise(words) if flag in WRITTEN]
            for path in filter(Path.is_file, outputs):
                path.unlink()
            if words[0] == "mpi" and not Path("solver").exists():
                launches.prepare(tmp_path_factory.mktemp("mpi"))
                shutil.copy(launches.program("openmpi", "c"), "solver")
            if words[0] in OWN_PROCESS:
                shell = ["timeout", "-k5", "120", "bash", "-c", 'fallow "$@"; exit', "bash", *words]
                done = subprocess.run(shell, stdin=subprocess.DEVNULL, capture_output=True, text=True)
                assert done.returncode == 0 and "summary failed" not in done.stderr, (words, done.stderr)
            else:
                run(*words)
            assert all(path.exists() for path in outputs), words


def test_every_command_in_a_block_is_found():
    for page, text in PAGES.items():
        shell = re.sub(r"#.*", "", "".join(body for kind, body in BLOCK.findall(text) if kind != "python"))
        calls = re.findall(rf"\bfallow +(?:--[\w-]*completion|(?:{'|'.join(COMMANDS)})\b)", shell)
        assert len(commands(text)) >= len(calls), page
    assert all(commands(PAGES[f"docs/{user}.md"]) for user in ("operator", "researcher", "director"))


def test_the_python_example_runs(here, capsys):
    (example,) = blocks(PAGES["docs/commands.md"], "python")
    exec(example, {})
    assert float(capsys.readouterr().out) >= 0 and (here / "report.html").exists()


def test_commands_in_the_text_have_the_flags_that_it_gives_them():
    for page, text in PAGES.items():
        for call in re.findall(r"`(?:exec )?fallow ([^`]+)`", BLOCK.sub("", text)):
            words = call.partition(" -- ")[0].split()
            command = COMMANDS.get(" ".join(words[:2])) or COMMANDS.get(words[0])
            assert command or words[0] in {"mpi", "COMMAND", *flags_of(CLI)}, (page, call)
            assert not command or set(re.findall(r"--[\w-]+", " ".join(words))) <= flags_of(command), (page, call)


def anchors(text):
    headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", text).lower())
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


def test_links_lead_to_pages_and_headings():
    broken = []
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", BLOCK.sub("", text)):
            path = (ROOT / page).parent / target if target else ROOT / page
            if not path.exists() or (anchor and anchor not in anchors(path.read_text())):
                broken.append((page, target, anchor))
    assert broken == []
    assert [page for page in PAGES if page != "README.md" and f"]({page})" not in PAGES["README.md"]] == []


def test_the_reference_has_every_command_option_and_function():
    text = PAGES["docs/commands.md"]
    assert [name for name in COMMANDS if not re.search(f"`fallow {name}[ `]", text)] == []
    flags = {flag for command in COMMANDS.values() for flag in flags_of(command)} - {"--calibrate"}
    assert set(re.findall(r"--[a-z][\w-]*", text)) - {"--help", "--version"} == flags
    functions = [name for name in fallow.__all__ if name.islower() or name.endswith("Options")]
    assert [name for name in functions if f"`{name}`" not in text] == []


def test_the_reference_has_every_setting_with_its_default():
    documented, table = {}, None
    for names, defaults in re.findall(r"(?m)^\| ([^|]*)\| ?([^|]*)\|", PAGES["docs/configuration.md"]):
        if defaults.strip() in ("default", "meaning"):
            table = documented.setdefault(re.sub(r"under `\[|\]`| ", "", names), {})
        elif names := re.findall(r"`(\w+)`", names):
            table |= dict(zip(names, defaults.replace("`", "").strip().split(", ") * len(names), strict=False))

    def shown(value):
        return f"{value:g}" if isinstance(value, float) else str(value or "")

    settings = msgspec.to_builtins(Settings())
    tables = {name: settings.pop(name) for name, value in list(settings.items()) if isinstance(value, dict)}
    variables = documented.pop("variable")
    expected = tables | {"setting": settings | {"timezone": "this machine's"}}
    assert documented == {name: {key: shown(value) for key, value in keys.items()} for name, keys in expected.items()}
    source = "".join(path.read_text() for path in ROOT.glob("src/fallow/**/*.py"))
    assert [name for name in variables if f'"{name}"' not in source and name != "TMPDIR"] == []
    assert {
        name for name in re.findall(r'"(FALLOW_\w+)"', source) if name not in PAGES["docs/configuration.md"]
    } == set()


def test_the_docs_have_the_sacct_command_and_the_job_table():
    assert SAVE_COMMAND in PAGES["docs/sources.md"]
    assert [column for column in SCHEMA if f"`{column}`" not in PAGES["docs/formats.md"]] == []
