"""Compiles a plan's programs in parallel, and on spare cores those that are likely to be needed next.

A call always waits for its own programs, so results do not depend on what is ready. The workers touch no
GPU, and live only while there is work. A ThreadPoolExecutor would finish its whole queue at exit.
"""

import collections
import contextlib
import contextvars
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent import futures

from . import cache
from .source import located_source
from .spec import Program

Job = tuple[Program, str]  # and its architecture

_log = logging.getLogger("trimat_cutlass")

_MOST_WORKERS = 16  # each takes over 100 MB, and a container may see far more cores than it may use
_LEAST_CORES_TO_PREFETCH = 4
_QUIET_SECONDS = 1.0
_STAGGER_SECONDS = 0.008  # between the workers, so that they reach NVRTC in the queue's order

# Asked only by a call that has to compile.
LIKELY_NEXT = contextvars.ContextVar[Callable[[], Iterable[Program]]]("LIKELY_NEXT", default=tuple)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool:
    def __init__(self) -> None:
        self.stalled_seconds = 0.0  # that calls have waited for the compiler
        self._lock, self._workers = threading.Lock(), 0
        self._queue = collections.deque[Job]()
        self._code: dict[Job, futures.Future[bytes | None]] = {}  # None leaves the compile to `cubin`

    def compile(self, programs: Iterable[Program], arch: str) -> None:
        """Returns when they are compiled. What has failed raises its error in `cubin`."""
        start = time.perf_counter()
        if not (pending := self._submit(programs, arch, urgent=True)):
            return
        if cores() >= _LEAST_CORES_TO_PREFETCH:
            with contextlib.suppress(Exception):  # a wrong guess must not fail the call
                self._submit(LIKELY_NEXT.get()(), arch, urgent=False)
        quiet = _QUIET_SECONDS - self.stalled_seconds - (time.perf_counter() - start)
        if futures.wait(pending, max(quiet, 0)).not_done:
            _explain_stall()
            futures.wait(pending)
        self.stalled_seconds += time.perf_counter() - start

    def start(self, programs: Iterable[Program], arch: str) -> None:
        """Begins to compile programs that are sure to be needed, and does not wait."""
        self._submit(programs, arch, urgent=False)

    def cubin(self, program: Program, arch: str) -> bytes:
        future = self._code.get((program, arch))
        return (future and future.result()) or cache.cubin(program, arch)

    def _submit(self, programs: Iterable[Program], arch: str, urgent: bool) -> list[futures.Future]:
        """Gives the futures that are not done."""
        jobs = [(program, arch) for program in dict.fromkeys(programs)]
        stored = {job: cache.stored(*job) for job in jobs if job not in self._code}
        with self._lock:
            for job, code in stored.items():
                if job not in self._code:
                    self._code[job] = futures.Future()
                    self._code[job].set_result(code) if code else self._queue.append(job)
            if urgent and self._queue:
                self._queue = collections.deque(sorted(self._queue, key=lambda job: job not in jobs))
            self._add_workers()
        return [self._code[job] for job in jobs if not self._code[job].done()]

    def _add_workers(self) -> None:
        count = min(len(self._queue), min(cores(), _MOST_WORKERS) - self._workers)
        # NVRTC parses one program at a time, so of those that start together, the longest go first.
        starting = [self._queue.popleft() for _ in range(count)]
        self._queue.extendleft(sorted(starting, key=lambda job: len(located_source(job[0]))))
        with contextlib.suppress(RuntimeError):  # at the limit of threads, or while Python exits
            for place in range(count):
                # Not a daemon: NVRTC must not be unloaded under it.
                work = functools.partial(self._work, place * _STAGGER_SECONDS)
                threading.Thread(target=work, name="trimat_cutlass compiler", daemon=False).start()
                self._workers += 1
        while self._queue and not self._workers:
            self._code[self._queue.pop()].set_result(None)

    def _work(self, delay: float = 0.0) -> None:
        time.sleep(delay)
        while True:
            with self._lock:
                if not self._queue:
                    self._workers -= 1
                    return
                job, code = self._queue.popleft(), None
            with contextlib.suppress(Exception):
                code = cache.cubin(*job) if threading.main_thread().is_alive() else None
            self._code[job].set_result(code)


@functools.cache
def _explain_stall() -> None:
    _log.warning("trimat_cutlass is compiling GPU kernels. Later runs will find them in %s.", cache.folder())


POOL = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.__init__)  # type: ignore[misc]
