"""Stacks read from outside, against what each interpreter says of itself."""

import json
import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from helpers.monitors import until
from helpers.support import FULL

from fallow.model.samples.threads import State
from fallow.monitor.watch.traced import Traced, open_memory
from fallow.probes.python.interpreter import TORN, Interpreter, UnknownPython
from fallow.probes.python.layouts import LAYOUTS
from fallow.probes.python.line_tables import line_at
from fallow.probes.python.runtime import Runtime, find_runtime
from fallow.probes.threads import state_of, thread_ids

# Debian's has the interpreter in the program itself, at a fixed address.
_FOLDERS = [
    "/usr/bin",
    *os.environ.get("FALLOW_TEST_PYTHONS", "").split(os.pathsep),
    *Path.home().glob(".pyenv/versions/*/bin"),
]
_FOUND = (Path(folder, f"python3.{minor}") for folder in filter(None, _FOLDERS) for minor in LAYOUTS)
PYTHONS = sorted({os.path.realpath(path) for path in (sys.executable, *_FOUND) if Path(path).exists()})
WAITS = """
import json, queue, socket, sys, threading, time, traceback

class Données:
    def 读(self):
        return list(map(lambda seconds:
            time.sleep(seconds), [600]))

def batches():
    yield Données().读()

def deep(levels):
    return deep(levels - 1) if levels else queue.Queue().get()

server = socket.create_server(("127.0.0.1", 0))
work = {
    "SLEEPING": lambda: [batch for batch in batches()],
    "WAITING": lambda: deep(30),
    "NETWORK": lambda: socket.create_connection(server.getsockname()).recv(1),
}
threads = {name: threading.Thread(target=target, daemon=True) for name, target in work.items()}
for thread in threads.values():
    thread.start()
while sys.stdin.readline():
    stacks = {name: traceback.extract_stack(sys._current_frames()[t.ident])[::-1] for name, t in threads.items()}
    frames = {name: [(f.name, f.filename, f.lineno) for f in stack] for name, stack in stacks.items()}
    print(json.dumps({t.native_id: [name, frames[name]] for name, t in threads.items()}), flush=True)
"""
LINES = """
import argparse, dis, json, sys, types

def codes(code):
    yield code
    for value in code.co_consts:
        if isinstance(value, types.CodeType):
            yield from codes(value)

source = open(argparse.__file__).read() + "\\ndef far():\\n a = 1" + "\\n" * 5000 + " while a: a = [" + "a," * 400 + "]"
found = [
    [list(c.co_linetable if sys.version_info >= (3, 10) else c.co_lnotab), c.co_firstlineno, [*dis.findlinestarts(c)]]
    for c in codes(compile(source, "file", "exec"))
]
print(json.dumps([sys.version_info[1], found]))
"""
BUSY = """
def inner(n):
    return n * n

def outer():
    return sum(inner(n) for n in range(100))

print(flush=True)
while True:
    outer()
"""


@contextmanager
def running(python, source, folder):
    (folder / "prøgram.py").write_text(source)
    with subprocess.Popen(
        [python, folder / "prøgram.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def traced(pid):
    """The process, and the stacks by their numbers."""
    stacks = [[]]
    return Traced(pid, open_memory, lambda stack: stacks.append(stack) or len(stacks) - 1), stacks


@pytest.mark.parametrize("python", PYTHONS)
def test_each_threads_stack_and_state_are_its_own(python, tmp_path):
    with running(python, WAITS, tmp_path) as process:
        followed, stacks = traced(process.pid)

        def agree():
            process.stdin.write(b"\n")
            own = json.loads(process.stdout.readline())
            read = {
                str(t.tid): [State(t.state).name, [[name.rpartition(".")[2], *rest] for name, *rest in stacks[t.stack]]]
                for t in followed.samples()
                if t.tid != process.pid
            }
            return read == own and own

        assert sum(len(stack) for _, stack in until(agree).values()) > 45
        assert followed.no_stacks is None and "TracerPid:\t0" in Path(f"/proc/{process.pid}/status").read_text()
        followed.close()


@pytest.mark.parametrize("python", PYTHONS)
def test_lines_are_those_of_the_interpreters_own_tables(python):
    minor, codes = json.loads(subprocess.check_output([python, "-c", LINES]))
    pairs = [
        (line_at(bytes(table), minor, first, at), line)
        for table, first, starts in codes
        for at, line in starts
        if line is not None
    ]
    assert len(pairs) > 1000 and [found for found, _ in pairs] == [line for _, line in pairs]


@pytest.mark.parametrize("python", PYTHONS if FULL else [sys.executable])
def test_a_stack_that_changes_while_it_is_read_is_whole_or_left_out(python, tmp_path):
    with running(python, BUSY, tmp_path) as process:
        process.stdout.readline()
        followed, stacks = traced(process.pid)
        while len(stacks) < 1000:
            list(followed.samples())
        followed.close()
    whole = [stack for stack in stacks if [frame[0] for frame in stack[-2:]] in (["outer", "<module>"], ["<module>"])]
    assert len(whole) >= 0.97 * len(stacks)


def test_a_shell_that_becomes_python_and_then_something_else(tmp_path):
    program = "import os, sys; sys.stdin.readline(); os.execvp('cat', ['cat'])"
    with subprocess.Popen(
        ["sh", "-c", 'read line; exec "$0" -c "$1"', sys.executable, program], stdin=subprocess.PIPE, bufsize=0
    ) as process:
        followed, stacks = traced(process.pid)
        for is_python in (False, True, False):
            until(
                lambda wanted=is_python: (
                    [bool(stacks[t.stack]) for t in followed.samples()] == [wanted]
                    and followed.no_stacks == (None if wanted else "not_python")
                )
            )
            process.stdin.write(b"\n") if process.poll() is None and (is_python or len(stacks) == 1) else None
        followed.close()


def test_an_unknown_release_is_not_guessed_at():
    for minor in (None, 7, 99):
        with pytest.raises(UnknownPython):
            Interpreter(0, Runtime(0, 0, minor))


@pytest.mark.parametrize("minor", LAYOUTS)
def test_memory_that_is_garbage_gives_an_error_and_soon(minor, tmp_path):
    """Every word points somewhere into the file, so every chain goes on for ever."""
    seeded, began = random.Random(minor), time.process_time()
    words = [4096] * 2 + [0] + [8 * seeded.choice((512, seeded.randrange(3000))) for _ in range(4000)]
    (tmp_path / "memory").write_bytes(b"".join(word.to_bytes(8, "little") for word in words))
    with (tmp_path / "memory").open() as memory:
        interpreter, errors = Interpreter(memory.fileno(), Runtime(0, 4096, minor)), 0
        for state in range(0, 8000, 8):
            try:
                assert len(interpreter.stack(state)) <= 200
            except TORN:
                errors += 1
        with suppress(*TORN):
            assert len(interpreter.threads({4096})) <= 1
    assert errors and time.process_time() - began < 10


def test_this_process_is_python_and_has_this_thread():
    runtime = find_runtime(os.getpid())
    assert runtime.minor == sys.version_info.minor and os.getpid() in thread_ids(os.getpid())


@pytest.mark.parametrize(
    ("letter", "channel", "state"),
    [
        (b"D", b"folio_wait_bit_common", State.STORAGE),
        (b"D", b"0", State.STORAGE),
        (b"S", b"ptlrpc_set_wait", State.STORAGE),
        (b"S", b"request_wait_answer", State.STORAGE),
        (b"D", b"rpc_wait_bit_killable", State.STORAGE),
        (b"D", b"os_acquire_rwlock_write", State.WAITING),
        (b"D", b"rwsem_down_write_slowpath", State.WAITING),
        (b"D", b"kernel_clone", State.WAITING),
        (b"S", b"inet_csk_accept", State.WAITING),
        (b"S", b"0", State.WAITING),
        (b"T", b"do_signal_stop", State.WAITING),
    ],
)
def test_waits_by_the_kernels_function(letter, channel, state):
    assert state_of(letter, channel) == state
