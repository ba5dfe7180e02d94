"""What a run measured, and its JSON form."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

TAKEN_OVER, PASSED_ON = "taken over", "passed on"  # in place of a kernel's name, under `accelerate()`


@dataclass
class Row:
    name: str
    group: str
    call: str
    op: str
    precision: str
    shape: Sequence[int]
    kernel: str = ""
    floor_us: float | None = None  # the roofline
    kernels: dict[str, float] = field(default_factory=dict)  # microseconds; more than one in a sweep
    peers: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # against float64, of the results that passed
    failures: dict[str, str] = field(default_factory=dict)  # wrong results and exceptions
    command: str = ""  # repeats a random row alone

    @property
    def time_us(self) -> float | None:
        return self.kernels.get(self.kernel)

    @property
    def peer(self) -> str | None:
        return self._fastest(self.peers)

    @property
    def best_kernel(self) -> str | None:
        return self._fastest(self.kernels)

    @property
    def ratio(self) -> float | None:
        if self.peer is None or self.time_us is None or self.kernel in self.failures:
            return None
        return self.peers[self.peer] / self.time_us

    @property
    def behind_best(self) -> float | None:
        """How much longer the default takes than the fastest kernel: 0.1 is 10%."""
        if self.best_kernel is None or self.time_us is None or self.kernel in self.failures:
            return None
        return self.time_us / self.kernels[self.best_kernel] - 1

    def _fastest(self, times: dict[str, float]) -> str | None:
        return min((name for name in times if name not in self.failures), key=times.__getitem__, default=None)


@dataclass
class Figure:
    """A measurement that is not a race between kernels."""

    name: str
    value: float
    unit: str
    detail: str = ""


@dataclass
class Report:
    card: str
    versions: str
    commands: list[str]
    rates: dict[str, float] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # of whole groups

    @property
    def failed(self) -> bool:
        return bool(self.failures) or any(row.failures for row in self.rows)

    def to_json(self) -> str:
        data = dataclasses.asdict(self)
        for row, fields in zip(self.rows, data["rows"], strict=True):
            fields.update(time_us=row.time_us, peer=row.peer, ratio=row.ratio)  # for other programs
        return json.dumps(data, indent=1)

    @classmethod
    def load(cls, paths: Sequence[Path]) -> Report:
        """Saved runs on one card as one report. Of two rows with one name, the later counts."""
        reports = [cls._read(path) for path in paths]
        if len(cards := {report.card for report in reports}) > 1:
            raise ValueError(f"runs on different cards cannot be merged: {', '.join(sorted(cards))}")
        return dataclasses.replace(
            reports[-1],
            commands=list(dict.fromkeys(command for report in reports for command in report.commands)),
            rates={name: rate for report in reports for name, rate in report.rates.items()},
            rows=list({row.name: row for report in reports for row in report.rows}.values()),
            figures=list({figure.name: figure for report in reports for figure in report.figures}.values()),
        )

    @classmethod
    def _read(cls, path: Path) -> Report:
        try:
            report = json.loads(path.read_text())
            rows, figures = _rebuilt(Row, report["rows"]), _rebuilt(Figure, report["figures"])
            return cls(**{**report, "rows": rows, "figures": figures})
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a run saved by trimat bench: {error!r}") from error


def _rebuilt(kind: type, records: list[dict[str, Any]]) -> list[Any]:
    """Records may have more keys: those that are derived, and those of other releases."""
    names = [x.name for x in dataclasses.fields(kind)]
    return [kind(**{name: record[name] for name in names if name in record}) for record in records]
