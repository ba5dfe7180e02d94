"""The kernel cache: what its key covers, and its faults, with real processes."""

import hashlib
import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.cache_worker import ARCH, PROGRAM
from trimat_cutlass._jit import cache, source, toolchain

CHECKOUT = Path(__file__).parents[2]
CUTLASS_PROGRAM = PROGRAM._replace(needs_cutlass=True)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIMAT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def code():
    return toolchain.compile_program(PROGRAM, ARCH).code


@pytest.fixture
def compiles(caplog):
    caplog.set_level(logging.INFO, "trimat_cutlass")
    return lambda: sum(message.startswith("compiling") for message in caplog.messages)


def start(fault="none"):
    path = os.pathsep.join([str(CHECKOUT), *filter(None, [os.environ.get("PYTHONPATH")])])
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-B", "-m", "tests.support.cache_worker", fault]
    return subprocess.Popen(command, env={**os.environ, "PYTHONPATH": path}, text=True, **pipes)


def finish(process, code):
    """Checks that the process got the right kernel, and returns its log."""
    with process:
        output, log = process.communicate(timeout=300)
    assert process.returncode == 0, log
    assert output.split()[-1] == hashlib.sha256(code).hexdigest()
    return log


def only_entry():
    (entry,) = (cache.folder() / "entries").iterdir()
    return entry


def make_read_only(folder):
    for path in (folder, *folder.rglob("*")):
        path.chmod(path.stat().st_mode & ~0o222)


@pytest.mark.exhaustive
def test_eight_ranks_race_and_one_is_killed_while_it_compiles(code):
    victim, *others = ranks = [start("waits-for-start") for _ in range(8)]
    for rank in ranks:
        assert rank.stdout.readline() == "ready\n"
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    with victim:
        next(line for line in victim.stderr if line.startswith("compiling"))
        victim.kill()
    assert victim.returncode == -signal.SIGKILL
    for rank in others:
        finish(rank, code)
    assert cache.count() == 1

    entry = only_entry()
    entry.write_bytes(entry.read_bytes()[:2000])
    log = finish(start(), code)
    assert "damaged" in log and "compiling" in log

    make_read_only(cache.folder())
    assert "compiling" not in finish(start("unprivileged"), code)


@pytest.mark.exhaustive
def test_a_process_killed_while_storing_leaves_no_entry(code):
    with start("killed-while-storing") as process:
        assert process.wait() == -signal.SIGKILL
    assert cache.count() == 0
    assert cache.cubin(PROGRAM, ARCH) == code
    assert cache.clear() == 1
    assert not [path for path in cache.folder().rglob("*") if path.is_file()]


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", ["full-disk", "unprivileged"])
def test_a_disk_that_cannot_be_written_costs_only_a_warning(fault, root, code):
    if fault == "unprivileged":
        root.mkdir()
        make_read_only(root)
    assert "Set TRIMAT_CACHE_DIR" in finish(start(fault), code)
    assert not [path for path in root.rglob("*") if path.is_file()]


def test_an_unusable_folder_warns_once(root, code, caplog):
    root.write_text("a file, not a folder")
    assert [cache.cubin(PROGRAM, ARCH) for _ in range(2)] == [code, code]
    assert caplog.text.count("cannot store kernels") == 1


@pytest.mark.sampled(at_most=1)
@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda entry: b"", id="empty"),
        pytest.param(lambda entry: bytes(len(entry)), id="zeros"),
        pytest.param(lambda entry: entry[:900] + bytes([entry[900] ^ 1]) + entry[901:], id="one bit"),
    ],
)
def test_a_damaged_entry_is_replaced(damage, code, compiles):
    cache.cubin(PROGRAM, ARCH)
    only_entry().write_bytes(damage(only_entry().read_bytes()))
    assert [cache.cubin(PROGRAM, ARCH) for _ in range(2)] == [code, code]
    assert compiles() == 2


def test_another_kernels_entry_is_not_taken_for_this_one(code):
    cache.cubin(PROGRAM, "sm_86")
    other = only_entry().read_bytes()
    cache.clear()
    cache.cubin(PROGRAM, ARCH)
    only_entry().write_bytes(other)
    assert cache.cubin(PROGRAM, ARCH) == code


def test_threads_share_the_cache(code):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(cache.cubin, [PROGRAM] * 4, [ARCH] * 4)) == [code] * 4
    assert cache.count() == 1


def test_a_full_cache_drops_what_was_used_longest_ago(monkeypatch):
    first, second, third = (PROGRAM._replace(text=f"// {n}\n{PROGRAM.text}") for n in range(3))
    monkeypatch.setattr(cache, "_MAX_BYTES", len(cache.cubin(first, ARCH)) * 5 // 2)
    for program in (second, first, third):
        time.sleep(0.02)  # file times are coarse
        cache.cubin(program, ARCH)
    assert [cache.holds(program, ARCH) for program in (first, second, third)] == [True, False, True]


def test_a_cache_can_be_moved(root, tmp_path, monkeypatch, code, compiles):
    cache.cubin(PROGRAM, ARCH)
    monkeypatch.setenv("TRIMAT_CACHE_DIR", str(shutil.move(root, tmp_path / "moved")))
    assert cache.cubin(PROGRAM, ARCH) == code
    assert compiles() == 1


def test_the_default_folder_is_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("TRIMAT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.folder().is_relative_to(tmp_path / "xdg" / "trimat_cutlass")
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.folder().is_relative_to(tmp_path / ".cache" / "trimat_cutlass")


def test_the_key_covers_the_card_the_compiler_and_its_options(monkeypatch):
    keys = {toolchain.fingerprint(PROGRAM, arch) for arch in (ARCH, "sm_86")}
    monkeypatch.setattr(toolchain, "nvrtc_version", lambda: (13, 99))
    keys.add(toolchain.fingerprint(PROGRAM, ARCH))
    monkeypatch.setattr(toolchain, "_OPTIONS", ("--std=c++20",))
    keys.add(toolchain.fingerprint(PROGRAM, ARCH))
    assert len(keys) == 4


def test_the_key_covers_a_header_that_a_header_includes(monkeypatch):
    headers = {"outer.cuh": '#include "inner.cuh"\n', "inner.cuh": "constexpr int size = 1;\n"}
    monkeypatch.setattr(source, "_read", headers.get)
    program = PROGRAM._replace(text='#include "outer.cuh"\n')
    before = toolchain.fingerprint(program, ARCH)
    headers["inner.cuh"] = "constexpr int size = 2;\n"
    assert toolchain.fingerprint(program, ARCH) != before


@pytest.mark.parametrize("library", ["cutlass_headers", "cccl_headers", "runtime_headers"])
def test_the_key_covers_a_librarys_version_but_not_its_place(library, monkeypatch):
    before, found = toolchain.fingerprint(CUTLASS_PROGRAM, ARCH), getattr(toolchain, library)()
    monkeypatch.setattr(toolchain, library, lambda: found._replace(folder=Path("elsewhere")))
    assert toolchain.fingerprint(CUTLASS_PROGRAM, ARCH) == before
    monkeypatch.setattr(toolchain, library, lambda: found._replace(version=(99, 0)))
    assert toolchain.fingerprint(CUTLASS_PROGRAM, ARCH) != before


def test_the_key_covers_the_stand_ins_text_but_not_their_place(tmp_path, monkeypatch):
    before = toolchain.fingerprint(CUTLASS_PROGRAM, ARCH)
    copy = shutil.copytree(toolchain._STAND_INS, tmp_path / "stand_ins")
    monkeypatch.setattr(toolchain, "_STAND_INS", copy)
    assert toolchain.fingerprint(CUTLASS_PROGRAM, ARCH) == before
    next(path for path in copy.rglob("*") if path.is_file()).write_text("// changed\n")
    assert toolchain.fingerprint(CUTLASS_PROGRAM, ARCH) != before
