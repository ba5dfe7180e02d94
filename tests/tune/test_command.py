"""`trimat tune` from end to end, with CUDA's graphs and events played by the CPU."""

import contextlib
import json
import types

import pytest
import torch

from tests.support.fake_driver import FakeDriver
from tests.tune.made_up import MadeUpCard
from trimat_cutlass._cli import main, options
from trimat_cutlass._jit import cache
from trimat_cutlass._jit.spec import Card
from trimat_cutlass._products.profiles import profile_of, profile_path, shipped_profile
from trimat_cutlass._tune import fit, measure, stopwatch
from trimat_cutlass._tune.shapes import products
from trimat_cutlass._tune.timings import card_line, read_timings, timed_line

CARD = Card.typical(90)


class FakeGpu:
    """Its clock advances by the made-up card's time for each call, at once or when its graph is replayed."""

    def __init__(self, monkeypatch):
        self.made_up, self.clock, self.capturing = MadeUpCard(CARD, noise=0), 0.0, None
        self.compiled, self.times, self.shapes, self.fails_after = set(), {}, 0, None
        FakeDriver(monkeypatch, self._launch)
        gpu, plan_trials, executable, watch = (
            self,
            measure.plan_trials,
            stopwatch.Executable,
            stopwatch.Stopwatch,
        )

        class Event:
            def __init__(self, enable_timing):
                self.synchronize = lambda: None

            def record(self, stream):
                self.clock = gpu.clock

            def elapsed_time(self, end):
                return (end.clock - self.clock) / 1000

        class Graph:
            def capture_begin(self, pool, capture_error_mode):
                self.microseconds, gpu.capturing = 0, self

            def capture_end(self):
                gpu.capturing = None

            def pool(self):
                return 1

            def replay(self):
                gpu.clock += self.microseconds

        class Timed(executable):
            def __init__(self, work, *rest):
                super().__init__(work, *rest)
                self.microseconds = gpu.times[id(work)]

            def __call__(self, *values):
                super().__call__(*values)
                if gpu.capturing:
                    gpu.capturing.microseconds += self.microseconds
                else:
                    gpu.clock += self.microseconds + 10  # the host's time, which no timing may include

        def planned(shape, card):
            works = plan_trials(shape, card)
            gpu.times = {id(works[x]): t for x, t in gpu.made_up.true_times(shape, works).items()}
            gpu.shapes += bool(gpu.compiled)
            return works

        stand_ins = {"Event": Event, "CUDAGraph": Graph, "stream": contextlib.nullcontext}
        stand_ins["Stream"] = lambda device: types.SimpleNamespace(cuda_stream=7)
        stand_ins |= {"current_device": lambda: 0, "get_device_name": lambda: "Made-up H100"}
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(options, "present_card", lambda: CARD)
        monkeypatch.setattr(cache, "cubin", lambda program, arch: gpu.compiled.add(program))
        monkeypatch.setattr(measure, "_SCOUTED", 40)
        monkeypatch.setattr(fit, "_ITERATIONS", 15)
        monkeypatch.setattr(stopwatch, "Executable", Timed)
        monkeypatch.setattr(stopwatch, "Stopwatch", lambda device: watch(torch.device("cpu")))
        monkeypatch.setattr(measure, "plan_trials", planned)
        # A second is 32 shapes, however fast this machine is.
        monkeypatch.setattr(measure, "time", types.SimpleNamespace(monotonic=lambda: gpu.shapes / 32))
        monkeypatch.setattr(torch, "randn", torch.empty)

    def _launch(self, seen):
        assert seen.program in self.compiled and int(seen.config.hStream) == 7
        if self.shapes == self.fails_after:
            raise RuntimeError("the card is gone")


@pytest.fixture
def gpu(monkeypatch):
    return FakeGpu(monkeypatch)


def tune(*arguments):
    profile_of.cache_clear()
    status = main(["tune", *map(str, arguments)])
    profile_of.cache_clear()
    return status


def test_it_times_fits_and_stores_and_the_saved_timings_give_the_same_fit(gpu, tmp_path, capsys):
    saved, output = tmp_path / "timings.jsonl", tmp_path / "new" / "profile.json"
    assert tune("--seconds", 3, "--precision", "float64", "--save-timings", saved) == 0
    report, progress = capsys.readouterr()
    card, name, timed = read_timings(saved)
    assert (card, name, gpu.shapes) == (CARD, "Made-up H100", 96)
    assert "float64" in report and str(profile_path(CARD)) in report
    assert all(title in progress for title in ("Compiling", "Timing", "Fitting"))
    profile = profile_of(CARD)
    assert profile.tuned == {"float64"} and profile.tables["float64"] != shipped_profile().tables["float64"]

    profile_path(CARD).unlink()
    for p, times, *_ in timed:
        assert times == pytest.approx(gpu.made_up.true_times(p, times), rel=1e-3)
    assert tune("--from-timings", saved, "--output", output) == 0
    assert not profile_path(CARD).exists()
    again = json.loads(output.read_text())["tables"]
    for name, row in profile.tables["float64"].items():
        assert again["float64"][name] == pytest.approx(row, rel=0.1, abs=0.01)
    assert again["16-bit"] == {x: list(y) for x, y in shipped_profile().tables["16-bit"].items()}


@pytest.mark.exhaustive
def test_a_second_run_keeps_the_other_precisions(gpu):
    assert tune("--seconds", 2, "--precision", "float64") == 0
    first = profile_of(CARD)
    gpu.compiled.clear()
    assert tune("--seconds", 2, "--precision", "16-bit") == 0
    second = profile_of(CARD)
    assert second.tuned == {"float64", "16-bit"} and second.tables["float64"] == first.tables["float64"]


def test_coefficients_that_choose_perfectly_are_kept(gpu, capsys):
    gpu.made_up = MadeUpCard(CARD, spread=1, noise=0)
    assert tune("--seconds", 2, "--precision", "complex64") == 0
    assert profile_of(CARD) == shipped_profile() and "kept" in capsys.readouterr().out


def test_a_failure_leaves_the_timings_so_far(gpu, tmp_path, capsys):
    gpu.fails_after = 4
    assert tune("--precision", "16-bit", "--save-timings", tmp_path / "saved") == 1
    assert "the card is gone" in capsys.readouterr().err
    assert len(read_timings(tmp_path / "saved").products) == 3 and not profile_path(CARD).exists()


@pytest.mark.parametrize("flag", ["--output", "--save-timings"])
def test_a_path_that_cannot_be_written_fails_before_any_compile(gpu, tmp_path, flag):
    (tmp_path / "file").touch()
    assert tune(flag, tmp_path / "file" / "below") == 1
    assert tune(flag, tmp_path) != 0
    assert not gpu.compiled


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(options, "present_card", lambda: None)
    assert tune() == 1
    assert "needs a GPU" in capsys.readouterr().err


def test_timings_that_cannot_be_fitted_are_refused(tmp_path, capsys):
    timed = MadeUpCard(CARD).timed(next(products("tf32", 0)))
    head, line = card_line(CARD, "Made-up H100"), timed_line(timed)
    negative = timed_line(timed._replace(microseconds=dict.fromkeys(timed.microseconds, -1)))
    for texts, status, words in [
        ([""], 2, "not a file from this version's --save-timings"),
        ([f"{head}\n{line[:-5]}"], 2, "not a file from this version's --save-timings"),
        ([f"{head}\n{negative}"], 2, "not a file from this version's --save-timings"),
        ([head, card_line(Card.typical(80), "Other")], 2, "different cards"),
        ([f"{head}\n{line}"], 1, "more --seconds"),
    ]:
        paths = [tmp_path / str(index) for index in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        assert tune("--from-timings", *paths) == status
        assert words in capsys.readouterr().err
    assert not profile_path(CARD).exists()


@pytest.mark.gpu
def test_it_times_a_real_card(tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "_SCOUTED", 6)
    saved = tmp_path / "timings.jsonl"
    assert tune("--seconds", 3, "--precision", "float32", "--save-timings", saved) == 0
    card, _, timed = read_timings(saved)
    assert profile_of(card) is not shipped_profile()
    for shape, times, *_ in timed:  # no card does 1,000 TFLOPS in float32
        assert min(times.values()) > max(shape.batch_count * shape.m * shape.n * shape.k / 1e9, 0.5)
