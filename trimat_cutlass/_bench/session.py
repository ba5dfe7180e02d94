"""One run of the benchmark: it measures into a report, tells its progress and saves as it goes."""

import importlib.util
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

from . import host, jax_jobs, jobs, residuals, switch
from .case import Case
from .report import Figure, Report, Row
from .roofline import measure_rates
from .runner import Runner, describe
from .tables import microseconds, speed_up

_SAVE_SECONDS = 2  # Saving after each of hundreds of short rows would take longer than the rows.


class Session:
    def __init__(self, runner: Runner, command: str, save: Path | None) -> None:
        self._runner, self._device, self._save_path = runner, runner.timer.device, save
        self._start = self._saved = time.perf_counter()
        card = torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else "CPU"
        self._report = Report(card, f"PyTorch {torch.__version__}, CUDA {torch.version.cuda}", [command])

    def run(self, cases: Sequence[Case], special_groups: Sequence[str]) -> Report:
        self._save()  # A path that cannot be written should fail before the work, not after it.
        try:
            self._measure(cases, special_groups)
        finally:
            self._save()
        return self._report

    def _measure(self, cases: Sequence[Case], special_groups: Sequence[str]) -> None:
        with self._runner.timer.active():
            self._tell("compiling the kernels that are not in the cache")
            self._runner.compile([*cases, *(host.CASES if "host" in special_groups else ())])
            if cases:
                self._guarded("roofline", self._rates)
            for index, row in enumerate(self._runner.rows(cases, self._report.rates)):
                self._add(row, f"{index + 1}/{len(cases)} ")
                if row.group in ("long", "U"):
                    self._memory(cases[index])
        for group in special_groups:
            if group == "host":
                self._host()
            elif group == "residuals":
                self._figures(group, lambda: residuals.figures(self._device))
            elif group == "memory":
                self._figures(group, lambda: switch.peak_memory(self._device))
            else:
                self._job(group)

    def _rates(self) -> None:
        self._report.rates = measure_rates(self._runner.timer)

    def _host(self) -> None:
        timer = self._runner.timer
        self._figures("host time", lambda: host.host_times(timer, host.SMALL_CASES))
        self._figures("planning", lambda: [host.planning(timer, host.KNOWN_SHAPES)])
        self._figures("a growing KV cache", lambda: host.growing_cache(timer, host.DECODING))
        for case in host.MEMORY_CASES:
            self._memory(case)
        self._figures("start-up", lambda: host.start_up(self._device))

    def _job(self, name: str) -> None:
        job = switch.all_jobs()[name]
        if job.needs and not importlib.util.find_spec(job.needs):
            self._tell(f"{name} is skipped: it needs `pip install {job.needs}`")
            return
        if name in switch.FIRST_STEPS:
            self._figures(name, lambda: [switch.first_step(name, self._device)])
            return
        row = jax_jobs.row if name in jax_jobs.JOBS else jobs.row
        self._guarded(name, lambda: self._add(row(name, self._device)))
        if job.sides[:1] == ("trimat",) and self._device.type == "cuda":
            self._figures(f"memory of {name}", lambda: [jobs.extra_memory(name, self._device)])

    def _memory(self, case: Case) -> None:
        self._figures(f"memory of {case.name}", lambda: [host.extra_memory(case, self._device)])

    def _figures(self, name: str, measure: Callable[[], Iterable[Figure]]) -> None:
        self._guarded(name, lambda: self._report.figures.extend(measure()))

    def _guarded(self, name: str, measure: Callable[[], None]) -> None:
        self._tell(f"measuring {name}")
        try:
            measure()
        except Exception as error:
            self._report.failures[name] = describe(error)
            self._tell(f"{name} FAILED: {describe(error)}")
        self._save()

    def _add(self, row: Row, count: str = "") -> None:
        self._report.rows.append(row)
        outcome = f"{row.kernel} {microseconds(row.time_us)} µs {speed_up(row.ratio)}"
        self._tell(f"{count}{row.name}: {f'FAILED {row.failures}' if row.failures else outcome}")
        if time.perf_counter() - self._saved > _SAVE_SECONDS:
            self._save()

    def _tell(self, message: str) -> None:
        print(f"[{time.perf_counter() - self._start:5.1f} s] {message}", file=sys.stderr, flush=True)

    def _save(self) -> None:
        if self._save_path:
            self._save_path.write_text(self._report.to_json() + "\n")
        self._saved = time.perf_counter()
