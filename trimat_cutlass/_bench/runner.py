"""Compiles what the cases need, then races and checks them one at a time."""

import contextlib
import fnmatch
import functools
import multiprocessing
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from dataclasses import dataclass

import torch

from .._jit import cache
from .._jit.pool import cores
from .._jit.spec import Card, Program
from .._torch.sample import Contender, Reference, Sample, launches
from ..integrations.accelerate import accelerate
from ..integrations.accelerate._gate import build as build_gate
from . import cliffs, cublas, cusolver
from .case import Case, matmul_precision
from .families import RECIPES
from .reference import TOLERANCES, errors
from .report import PASSED_ON, TAKEN_OVER, Row
from .roofline import roofline_us
from .timing import FEWEST_ROUNDS, Timing, WallTimer, timer_for

Rates = dict[str, float]

_BUDGETS_MS = {"variants": 100, "between": 15, "sizes": 30, "orders": 40, "sweep": 30}
# A backward pass wakes another thread, whose time varies too much for a few rounds.
_BUDGETS_MS |= dict.fromkeys(cliffs.GROUPS, 40) | dict.fromkeys(cliffs.PRODUCT_GROUPS, 10)
_BUDGETS_MS |= {"solve_variants": 40, "lu_orders": 20}
_ROW_BUDGET_MS = 200
_CLOSE_RACES, _CLEAR_GAIN = 7, 1.5
_NEVER_SWEPT = ("reference", "torch", "tri_*")
_TILED_MOST_OPERATIONS = 2e9  # Beyond this it cannot win, and would take most of the sweep's time.
_PEER_SLACK = 8  # Peers may round partial sums and scores to the operands' type.


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


@dataclass(frozen=True)
class Runner:
    timer: WallTimer
    budget_ms: float | None = None  # of timed calls, for each row
    without: Sequence[str] = ()  # patterns of the peers and the sweep's kernels to leave out

    def compile(self, cases: Sequence[Case]) -> None:
        """Fills the kernel cache on all cores. What fails here fails again in its row, and is shown there."""
        if self.timer.device.type != "cuda":
            return
        card = Card.of_device(self.timer.device.index)
        pool = ThreadPoolExecutor(cores())
        try:
            wait([pool.submit(cache.cubin, program, card.arch) for program in self.programs(cases, card)])
        finally:
            pool.shutdown(cancel_futures=True)

    def programs(self, cases: Sequence[Case], card: Card) -> list[Program]:
        """All that the cases will launch, those that are slowest to compile first."""
        programs: list[Program] = []
        for case in [*cases, *(case.baseline for case in cases if case.baseline)]:
            with contextlib.suppress(Exception), matmul_precision(case.precision):
                sample = case.sample()
                for kernel in self._kernels(case, sample, card)[1].values():
                    programs += [x.program for call in sample.explain(card, kernel) for x in launches(call)]
        return sorted(dict.fromkeys(programs), key=lambda program: not program.needs_cutlass)

    def rows(self, cases: Sequence[Case], rates: Rates) -> Iterator[Row]:
        """A row for each case. A kernel's fault costs its process the GPU, so a fresh process goes on."""
        waiting, has_device = list(reversed(cases)), True
        while waiting and has_device:
            row = self.run(waiting.pop(), rates)
            has_device = self._has_device()
            yield row
        settings = self.timer.device, self.budget_ms, self.without
        while waiting:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                has_device = True
                while waiting and has_device:
                    row, has_device = process.submit(_run_apart, waiting.pop(), rates, *settings).result()
                    yield row

    def run(self, case: Case, rates: Rates | None = None) -> Row:
        """A wrong result or an exception ends up in the row's failures."""
        row = Row(case.name, case.group, case.call, case.op, case.precision, case.shape)
        row.floor_us = roofline_us(case, rates) if rates else None
        row.command = case.command if case.group in cliffs.GROUPS else ""
        try:
            with matmul_precision(case.precision):
                self._race(case, row)
        except Exception as error:
            row.failures["run"] = describe(error)
        return row

    def _has_device(self) -> bool:
        try:
            self.timer.synchronize()
        except RuntimeError:
            return False
        return True

    def _race(self, case: Case, row: Row) -> None:
        sample = case.sample(self.timer.device)
        if case.accelerated:
            timings = self._switched_timings(case, sample.eager, row)
            self._check(case, dict.fromkeys(timings, sample.eager), timings, [TAKEN_OVER, PASSED_ON], row)
        else:
            row.kernel, kernels = self._kernels(case, sample)
            contenders = {name: sample.contender(kernel) for name, kernel in kernels.items()}
            contenders.update(self._peers(case, sample))
            timings = self._timings(case, contenders, row)
            self._check(case, {name: contenders[name] for name in timings}, timings, kernels, row)

    def _switched_timings(self, case: Case, eager: Contender, row: Row) -> dict[str, Timing]:
        """Throwing the switch takes too long for every round to have both sides, and the host's speed drifts.
        So a close race is run several times, and each side keeps its best.
        """
        build_gate(wait=True)
        best: dict[str, Timing] = {}
        for _ in range(_CLOSE_RACES):
            timings = self._timings(case, {"eager": eager}, row)
            with accelerate() as handle:
                switched = self._timings(case, {TAKEN_OVER: eager}, row)
            row.kernel = TAKEN_OVER if handle.report().taken else PASSED_ON
            if switched:
                timings[row.kernel] = switched[TAKEN_OVER]
            for name, timing in timings.items():
                best[name] = min(timing, best.get(name, timing), key=lambda x: x.microseconds)
            if len(timings) < 2 or best["eager"].microseconds > _CLEAR_GAIN * best[row.kernel].microseconds:
                break
        return best

    def _timings(self, case: Case, contenders: dict[str, Contender], row: Row) -> dict[str, Timing]:
        calls = {}
        for name, contender in contenders.items():
            try:
                contender.call()  # Loading, compiling and making handles stay out of the race.
                calls[name] = contender.call
            except Exception as error:
                row.failures[name] = describe(error)
        budget = self.budget_ms or _BUDGETS_MS.get(case.group, _ROW_BUDGET_MS * max(len(case.peers), 1))
        # One round tells a cliff from noise, and more would let a slow shape hold up all the others.
        rounds = 1 if case.group in cliffs.GROUPS else FEWEST_ROUNDS
        in_graphs = RECIPES[case.op].in_graphs and not case.accelerated
        timer = self.timer if in_graphs else WallTimer(self.timer.device)
        return timer.race(calls, budget, rounds) if calls else {}

    def _check(
        self,
        case: Case,
        contenders: dict[str, Contender],
        timings: dict[str, Timing],
        kernels: Collection[str],
        row: Row,
    ) -> None:
        for name, error_size in _errors(contenders, timings).items():
            (row.kernels if name in kernels else row.peers)[name] = timings[name].microseconds
            is_ours = name in kernels and name != PASSED_ON
            tolerance = TOLERANCES[case.precision] * (1 if is_ours else _PEER_SLACK)
            if case.group in cliffs.GROUPS and not is_ours:  # it may add a million terms one by one
                tolerance = max(tolerance, TOLERANCES["bfloat16"])
            if error_size <= tolerance:
                row.errors[name] = error_size
            else:
                row.failures[name] = f"wrong result: error {error_size:.2e}, tolerance {tolerance:.2e}"

    def _kernels(
        self, case: Case, sample: Sample, card: Card | None = None
    ) -> tuple[str, dict[str, str | None]]:
        """The name of the row's kernel, and the `kernel=` of each kernel to time."""
        explained = sample.explain(card, case.kernel)[0]
        left_out = [*_NEVER_SWEPT, *self.without]
        if sample.useful_work()[0] > _TILED_MOST_OPERATIONS:
            left_out.append("tiled")
        others = explained.candidates if case.group == "sweep" else ()
        # An engine's own name stands for one of its tiles, which is timed anyway.
        left_out += [name for name in others if fnmatch.filter(others, f"{name}_*x*")]
        kernels: dict[str, str | None] = {name: name for name in others if not _matches(name, left_out)}
        return explained.kernel, {**kernels, explained.kernel: case.kernel}

    def _peers(self, case: Case, sample: Sample) -> dict[str, Contender]:
        if baseline := case.baseline:
            return {baseline.name: baseline.sample(self.timer.device).contender(baseline.kernel)}
        families = {
            "eager": lambda: {"eager": sample.eager},
            "cublas": lambda: cublas.peers(case.op, sample),
            "cusolver": lambda: cusolver.peers(case.op, sample),
            **sample.peers,
        }
        return {
            name: peer
            for family in case.peers or RECIPES[case.op].strongest_peers
            if family in families and not _matches(family, self.without)
            for name, peer in families[family]().items()
            if not _matches(name, self.without)
        }


_timer_of_this_process = functools.cache(timer_for)


def _run_apart(
    case: Case, rates: Rates, device: torch.device, budget_ms: float | None, without: Sequence[str]
) -> tuple[Row, bool]:
    runner = Runner(_timer_of_this_process(device), budget_ms, without)
    with runner.timer.active():
        return runner.run(case, rates), runner._has_device()


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _errors(contenders: dict[str, Contender], timings: dict[str, Timing]) -> dict[str, float]:
    """The worst error of each contender. A reference that several share is computed once."""
    claims: dict[Reference, dict[str, torch.Tensor]] = {}
    for name, contender in contenders.items():
        observed = contender.observe(*timings[name].results)
        for reference, result in zip(contender.references, observed, strict=True):
            claims.setdefault(reference, {})[name] = result
    worst = dict.fromkeys(contenders, 0.0)
    for reference, results in claims.items():
        for name, error in zip(results, errors(reference, list(results.values())), strict=True):
            worst[name] = max(worst[name], error)
    return worst
