"""The one model of a product's time: a roofline for each launch. `trimat tune` fits its coefficients."""

from typing import Any, NamedTuple

from .problem import Traffic


class Features(NamedTuple):
    """What one launch does. Each kernel has its own units of a job and of a step of its main loop."""

    row: str  # of its coefficients
    traffic: Traffic
    serial_steps: float  # of the longest job
    jobs: float  # on the busiest SM
    steps: float  # likewise
    scattered_a: float = 0  # how far the loads of a step are from touching the fewest cache lines
    scattered_b: float = 0
    results: float = 1  # of a job; for a tile, the share of it that lies within the matrix
    masked: float = 0  # how often a diagonal crosses a job
    neighbors: float = 0  # the other jobs that share an SM with the longest one
    loaded: float = 0  # megabytes that all jobs load from L2
    reread: float = 0  # megabytes that may have left L2 before their next use
    splits: int = 1  # that a split-K reduction adds up


class Coefficients(NamedTuple):
    """Microseconds for each unit, down to `reread`. The others are relative."""

    launch: float
    serial_step: float
    serial_uncached: float
    serial_neighbor: float
    serial_load: float
    serial_epilogue: float
    step: float
    job: float
    read: float
    written: float
    slowly_written: float
    loaded: float
    reread: float
    scattered_a: float
    scattered_b: float
    full_step: float
    full_job: float
    masked_job: float
    unaligned: float
    straddling: float
    transposed: float
    mirrored: float
    adds: float
    uncached_step: float
    uncached_bytes: float
    overlap: float  # at 0 the three bounds add up, and as it grows only the largest counts


def microseconds(f: Features, c: Coefficients) -> Any:
    """The fit passes a tensor in place of each number."""
    read, written, uncached, unaligned, straddling, transposed, mirrored, adds = f.traffic
    load = c.scattered_a * f.scattered_a + c.scattered_b * f.scattered_b + c.full_step * f.results
    store = c.unaligned * unaligned + c.straddling * straddling + c.transposed * transposed
    store = store + c.mirrored * mirrored + c.adds * adds
    epilogue = f.results * (c.full_job + store) + c.masked_job * f.masked

    latency = c.serial_step + c.serial_uncached * uncached + c.serial_neighbor * f.neighbors
    critical_path = f.serial_steps * (latency + c.serial_load * load) + c.serial_epilogue * epilogue
    compute = f.steps * c.step * (1 + load + c.uncached_step * uncached) + f.jobs * c.job * (1 + epilogue)
    memory = c.read * read + (c.written + c.slowly_written * store) * written
    memory = memory * (1 + c.uncached_bytes * uncached) + c.loaded * f.loaded + c.reread * f.reread
    power = 1 + c.overlap
    return c.launch + (critical_path**power + compute**power + memory**power) ** (1 / power)


def lower_bound(traffic: Traffic, jobs: float, steps: float, c: Coefficients) -> float:
    """Of `microseconds`, for every launch with at least these features. It takes a fifth of the time."""
    return c.launch + max(steps * c.step + jobs * c.job, c.read * traffic.read + c.written * traffic.written)
