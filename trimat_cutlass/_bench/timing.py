"""Times several calls against each other, interleaved, and keeps what they wrote over poisoned memory."""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

Calls = Mapping[str, Callable[[], Any]]

_RUN_US = 1000  # long enough to hide the few microseconds between two replays
_LOOP_US = 5000  # the same for the first launch and the synchronisation of an eager loop
_MOST_CALLS = 40
FEWEST_ROUNDS, _MOST_ROUNDS = 5, 101


class Timing(NamedTuple):
    microseconds: float
    results: tuple[Tensor, ...]


def _as_tuple(returned: Any) -> tuple[Tensor, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


def _poison(results: tuple[Tensor, ...]) -> None:
    for result in results:
        result.fill_(math.nan if result.is_floating_point() or result.is_complex() else -1)


def _rounds(budget_ms: float, round_us: float, fewest: int) -> int:
    return max(fewest, min(_MOST_ROUNDS, int(budget_ms * 1000 / round_us)))


def _calls_in_a_row(estimates: list[float], budget_ms: float, run_us: float) -> int:
    affordable = budget_ms * 1000 / (FEWEST_ROUNDS * sum(estimates))
    return max(1, int(min(_MOST_CALLS, run_us / min(estimates), affordable)))


class WallTimer:
    """Loops of eager calls by the host's clock: for the CPU, and for calls that a graph cannot hold."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def active(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which tensors are made, raced and checked."""
        return contextlib.nullcontext()

    def race(self, calls: Calls, budget_ms: float, fewest_rounds: int = FEWEST_ROUNDS) -> dict[str, Timing]:
        """The median time of each call, which has run once before, and its results."""
        estimates = self._round(calls, 1)
        count = _calls_in_a_row(estimates, budget_ms, _LOOP_US)
        if count > 1:  # a single call finds the host cold, and would make the loop too short
            estimates = self._round(calls, count)
            count = _calls_in_a_row(estimates, budget_ms, _LOOP_US)
        wanted = _rounds(budget_ms, count * sum(estimates), fewest_rounds)
        rounds = [estimates] * (count == 1)
        rounds += [self._round(calls, count) for _ in range(wanted - len(rounds))]
        timings = {}
        for (name, call), times in zip(calls.items(), zip(*rounds, strict=True), strict=True):
            _poison(_as_tuple(call()))
            timings[name] = Timing(statistics.median(times), _as_tuple(call()))
        return timings

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _round(self, calls: Calls, count: int) -> list[float]:
        times = []
        for call in calls.values():
            if count > 1:  # after another's loop, the first call takes the host five times as long
                call()
            self.synchronize()
            start = time.perf_counter()
            for _ in range(count):
                call()
            self.synchronize()
            times.append((time.perf_counter() - start) * 1e6 / count)
        return times


class GraphTimer(WallTimer):
    """Replays of CUDA graphs between events, on a stream of its own."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)
        # Holds the memory pool that all graphs share, which would end with its last graph.
        self._pool_owner: torch.cuda.CUDAGraph | None = None
        self._rest_seconds = 0.0

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with torch.cuda.stream(self._stream):
            yield

    def race(self, calls: Calls, budget_ms: float, fewest_rounds: int = FEWEST_ROUNDS) -> dict[str, Timing]:
        # The first turn finds the host cold, and would make a short call look long enough for a short graph.
        estimates = self._between_events([*calls.values()] * 2)[len(calls) :]
        count = _calls_in_a_row(estimates, budget_ms, _RUN_US)
        graphs, results = zip(*(self._capture(call, count) for call in calls.values()), strict=True)
        replays = [graph.replay for graph in graphs]

        # The card makes up for a second above its power limit with a dip in its clocks. Resting for as long
        # as the last race took keeps that dip from falling on this one.
        time.sleep(self._rest_seconds)
        start = time.perf_counter()
        self._between_events(replays)  # The first replay uploads the graph.
        rounds = _rounds(budget_ms, sum(self._between_events(replays)), fewest_rounds)
        # Each round starts one further on, so that nobody always inherits the same neighbour's heat.
        order = [(turn + place) % len(graphs) for turn in range(rounds) for place in range(len(graphs))]
        samples: list[list[float]] = [[] for _ in graphs]
        for index, elapsed in zip(order, self._between_events([replays[i] for i in order]), strict=True):
            samples[index].append(elapsed / count)

        # In the order of capture, no graph's temporaries can lie in an earlier graph's results.
        for replay, tensors in zip(replays, results, strict=True):
            _poison(tensors)
            replay()
        self._stream.synchronize()
        self._rest_seconds = min(time.perf_counter() - start, 1.0)
        return {
            name: Timing(statistics.median(times), tensors)
            for name, times, tensors in zip(calls, samples, results, strict=True)
        }

    def _between_events(self, calls: list[Callable[[], Any]]) -> list[float]:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(len(calls) + 1)]
        events[0].record(self._stream)
        for call, event in zip(calls, events[1:], strict=True):
            call()
            event.record(self._stream)
        events[-1].synchronize()
        return [max(start.elapsed_time(end) * 1000, 1.0) for start, end in itertools.pairwise(events)]

    def _capture(
        self, call: Callable[[], Any], count: int
    ) -> tuple[torch.cuda.CUDAGraph, tuple[Tensor, ...]]:
        # torch.cuda.graph() would collect garbage and empty the allocator, which takes longer than the race.
        graph, owner = torch.cuda.CUDAGraph(), self._pool_owner
        self._pool_owner = None  # A pool is of no use after a failed capture.
        graph.capture_begin(pool=None if owner is None else owner.pool(), capture_error_mode="relaxed")
        try:
            for _ in range(count - 1):
                call()
            results = _as_tuple(call())
        finally:
            graph.capture_end()
        self._pool_owner = graph
        return graph, results


def timer_for(device: torch.device) -> WallTimer:
    return GraphTimer(device) if device.type == "cuda" else WallTimer(device)
