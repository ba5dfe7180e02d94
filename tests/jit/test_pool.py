"""Programs compile in parallel and ahead of need, and the threads get in nobody's way."""

import os
import subprocess
import sys
import threading
import time

import pytest

from trimat_cutlass._jit import cache, pool
from trimat_cutlass._jit.spec import Program

ARCH = "sm_90a"
FIRST, SECOND, LATER = (Program(name, "", "") for name in ("first", "second", "later"))


@pytest.fixture
def compiling(monkeypatch):
    """Gives a new pool on four cores, whose compiler calls `hook` and returns a program's name."""

    def make(hook):
        monkeypatch.setattr(cache, "cubin", lambda program, arch: (hook(program), program.entry.encode())[1])
        return pool.Pool()

    monkeypatch.setattr(cache, "stored", lambda program, arch: None)
    monkeypatch.setattr(pool, "cores", lambda: 4)
    return make


def test_a_plan_and_what_is_likely_next_compile_at_once_and_only_the_plan_is_waited_for(compiling):
    together, may_end, compiled = threading.Barrier(3, timeout=20), threading.Event(), []

    def hook(program):
        together.wait()
        assert program is not LATER or may_end.wait(20)
        compiled.append(program)

    own, token = compiling(hook), pool.LIKELY_NEXT.set(lambda: [SECOND, LATER])
    own.compile([FIRST, SECOND, FIRST], ARCH)
    pool.LIKELY_NEXT.reset(token)
    assert sorted(compiled) == [FIRST, SECOND]
    may_end.set()
    assert [own.cubin(x, ARCH) for x in (FIRST, SECOND, LATER)] == [b"first", b"second", b"later"]
    assert len(compiled) == 3


def test_of_the_programs_that_start_together_the_longest_go_first(compiling, monkeypatch):
    started, programs = [], [Program("kernel", "", "\n" * size) for size in (1, 3, 4, 2, 9)]
    own = compiling(started.append)
    monkeypatch.setattr(threading.Thread, "start", lambda thread: None)
    own._submit(programs, ARCH, urgent=True)
    own._work()
    assert [len(program.text) for program in started] == [4, 3, 2, 1, 9]


def test_errors_reach_the_caller_and_a_wrong_guess_does_not(compiling):
    def hook(program):
        time.sleep(0.01)
        raise RuntimeError(program.entry)

    own, token = compiling(hook), pool.LIKELY_NEXT.set(lambda: 1 / 0)
    own.compile([FIRST], ARCH)
    pool.LIKELY_NEXT.reset(token)
    with pytest.raises(RuntimeError, match="first"):
        own.cubin(FIRST, ARCH)


def test_only_a_long_stall_is_explained_and_only_once(compiling, monkeypatch, caplog):
    pool._explain_stall.cache_clear()
    own = compiling(lambda program: time.sleep(0.05))
    for program, quiet_seconds, messages in ((FIRST, 60, 0), (SECOND, 0.06, 1), (LATER, 0, 1)):
        monkeypatch.setattr(pool, "_QUIET_SECONDS", quiet_seconds)
        own.compile([program], ARCH)
        assert caplog.text.count("is compiling GPU kernels") == messages
    assert own.stalled_seconds > 0.14


# The package itself would import PyTorch, which takes longer than all of this.
INTERRUPTED = """
import os, signal, sys, threading, time, types
for name in ("jit", "jit.cache", "jit.source", "jit.spec"):
    sys.modules[name] = types.ModuleType(name)
sys.modules["jit"].__path__, sys.modules["jit.spec"].Program = [sys.argv[1]], str
sys.modules["jit.source"].located_source = str
from jit import cache, pool

def cubin(program, arch):
    if program == "0" and os.getpid() == parent:
        os.kill(parent, signal.SIGINT)
    time.sleep(0.3 * program.isdigit())
    os.write(1, f"{program} ".encode())
    return b"code"

def late():
    threading.main_thread().join()
    pool.POOL.compile(["late"], "")
    pool.POOL.cubin("late", "")

cache.cubin, cache.stored, cache.folder, pool.cores = cubin, lambda *x: None, str, lambda: 1
parent = os.getpid()
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    pool.POOL.compile(map(str, range(100)), "")
except KeyboardInterrupt:
    if not os.fork():
        pool.POOL.compile(["forked"], "")
        sys.exit()
    os.wait()
    threading.Thread(target=late).start()
"""


def test_ctrl_c_fork_and_exit_do_not_wait_for_the_queue():
    command = [sys.executable, "-c", INTERRUPTED, os.path.dirname(pool.__file__)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    assert {"0", "forked", "late"} <= {*done.stdout.split()} and len(done.stdout.split()) < 20, done
