"""A card whose timings come from known coefficients, with noise."""

import itertools
import math
import random

from trimat_cutlass._products.cost_model import microseconds
from trimat_cutlass._products.profiles import shipped_profile
from trimat_cutlass._tune.fit import Sample
from trimat_cutlass._tune.shapes import products
from trimat_cutlass._tune.timings import Timed
from trimat_cutlass._tune.trials import candidates, plan_trials


class MadeUpCard:
    """Each row's launch, steps and jobs differ from the shipped ones by up to a factor of `spread`."""

    def __init__(self, card, spread=2.0, noise=0.02):
        self.card, self.noise, self.rng = card, noise, random.Random(0)
        varied = ("launch", "serial_step", "step", "job")
        self.rows = {
            (precision, name): row._replace(
                **{x: getattr(row, x) * spread ** self.rng.uniform(-1, 1) for x in varied}
            )
            for precision, table in shipped_profile().tables.items()
            for name, row in table.items()
        }

    def true_times(self, p, keys):
        found = candidates(p, self.card)
        return {
            key: sum(microseconds(x, self.rows[p.precision, x.row]) for x in found[key][1].features)
            for key in keys
        }

    def timed(self, p):
        # Besides the noise of each timing, the model misses something of each product.
        shared, times = self.rng.gauss(0, 3 * self.noise), self.true_times(p, plan_trials(p, self.card))
        return Timed(
            p, {key: t * math.exp(shared + self.rng.gauss(0, self.noise)) for key, t in times.items()}
        )

    def samples(self, precision, count, seed=0):
        drawn = map(self.timed, itertools.islice(products(precision, seed), count))
        return [x for x in (Sample.of(timed, self.card) for timed in drawn) if x]
