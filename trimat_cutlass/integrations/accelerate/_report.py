"""Counts what becomes of each call."""

import collections
import ctypes
import functools
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..._jit.pool import POOL

TAKEN = "taken over"

# Why a call is passed on.
SMALL = "too small to gain"
THIN = "too thin to gain"
DENSE = "a dense product gains only in float32"
TF32 = "TF32 is allowed"
CARD = "not known to be faster on this card"
OLD_CARD = "the GPU is older than sm_80"
DTYPE = "unsupported dtype"
ARGUMENTS = "arguments left to PyTorch's checks"
SPECIAL_TENSOR = "a subclass, a named tensor or a lazily negated view"
OUT = "out has another shape or dtype"
WATCHED = "a mode or a transform is active"
SAVED = "this release of PyTorch saves other tensors"
OVERRIDDEN = "another library has its own kernel"
ATTENTION = "attention gains only if causal and float32, without dropout or a mask"
UNPIVOTED = "LU without pivoting"
WIDE = "the heads are too wide to gain"
HOOKED = "grouped heads under checkpointing or other hooks on saved tensors"
MEMORY = "too little memory for the workspace"
DEFICIENT = "the rank is deficient to working precision"
UNCOVERED = "not covered"
UNCOUNTED = "left out of the report"

# Heavy linear algebra that the switch leaves to PyTorch: its name in aten, and the one that users know.
UNCOVERED_NAMES = {
    name: "linalg." + name.partition("linalg_")[2]
    for name in ("_linalg_eigh", "linalg_eig", "_linalg_svd", "linalg_matrix_exp")
}
_COMPILING = ("", "milliseconds of compiling")

Tally = collections.Counter[tuple[str, str]]

# By operation and outcome. A thread is not interrupted within `+= 1` on these, so they need no lock.
COUNTS: dict[str, dict[str, int]] = collections.defaultdict(lambda: collections.defaultdict(int))
NATIVE_COUNTS: dict[tuple[str, str], ctypes.c_int64] = collections.defaultdict(ctypes.c_int64)  # the gate's


@functools.cache
def warn_of_no_gpu() -> None:
    message = "trimat_cutlass.accelerate() does nothing here: it needs an NVIDIA GPU, sm_80 or newer"
    warnings.warn(message, RuntimeWarning, stacklevel=4)


def tally() -> Tally:
    counted = Tally(
        {(name, outcome): n for name, counts in COUNTS.copy().items() for outcome, n in counts.copy().items()}
    )
    counted[_COMPILING] = round(1000 * POOL.stalled_seconds)
    return counted + Tally({key: n.value for key, n in NATIVE_COUNTS.copy().items()})


@dataclass(frozen=True)
class Report:
    """What became of PyTorch's calls. `str` gives a table."""

    taken: dict[str, int]  # by operation
    passed: dict[str, dict[str, int]]  # by operation and reason
    uncovered: dict[str, int] = field(default_factory=dict)  # large calls that the switch has no kernel for
    compile_seconds: float = 0.0  # that calls waited for the compiler

    @classmethod
    def _of(cls, counted: Tally) -> "Report":
        report = cls({}, {}, {}, counted.pop(_COMPILING, 0) / 1000)
        for (name, outcome), count in counted.most_common():
            if outcome == TAKEN:
                report.taken[name] = count
            elif outcome == UNCOVERED:
                report.uncovered[name] = count
            elif outcome != UNCOUNTED:
                report.passed.setdefault(name, {})[outcome] = count
        return report

    def __str__(self) -> str:
        return "\n".join([self._table(), *self._advice()])

    def _advice(self) -> Iterator[str]:
        if self.uncovered:
            calls = ", ".join(f"{name} ({count:,})" for name, count in self.uncovered.items())
            yield f"The switch does not cover {calls}."
        if self.compile_seconds:
            yield (
                f"Compiling took {self.compile_seconds:.1f} s. The kernels are cached, so time a second run. "
                "`trimat precompile` compiles them ahead."
            )
        if self.passed and "gpytorch" in sys.modules and "linalg_cholesky_ex" not in self.taken:
            yield (
                "Above 800 points GPyTorch iterates instead of using Cholesky, and gains nothing. "
                "Try `with gpytorch.settings.max_cholesky_size(10**6):`."
            )
        elif self.passed and not self.taken:
            yield "Nothing was taken over, so this program is no faster with the switch."

    def _table(self) -> str:
        rows = [("operation", TAKEN, "passed on", "why")]
        for name in sorted({*self.taken, *self.passed}):
            reasons = self.passed.get(name, {})
            why = "; ".join(f"{reason} ({count:,})" for reason, count in reasons.items())
            rows.append((name, f"{self.taken.get(name, 0):,}", f"{sum(reasons.values()):,}", why))
        if len(rows) == 1:
            return "No calls were taken over or passed on."
        width = max(len(row[0]) for row in rows)
        return "\n".join(f"{a:<{width}}  {b:>10}  {c:>10}  {d}".rstrip() for a, b, c, d in rows)
