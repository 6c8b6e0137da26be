"""Three simulators with randomness of their own, each with a wide box and a truth."""

import math

import numba
import numpy as np

import mmd_scale as ms


@numba.njit
def ricker(theta, rng, n):
    """A population's noisy counts, as the roots of each and of the next."""
    log_r, sigma, phi = theta
    size, counts = 1.0, np.empty(n + 1)
    for t in range(-50, n + 1):
        size = max(size * math.exp(log_r - size + sigma * rng.normal()), 1e-100)
        counts[max(t, 0)] = math.sqrt(rng.poisson(phi * size))
    return np.column_stack((counts[:-1], counts[1:]))


@numba.njit
def queue(theta, rng, n):
    """The times between departures from one server, whose service times are uniform."""
    least, spread, rate = theta
    arrival = departure = 0.0
    gaps = np.empty(n)
    for i in range(n):
        arrival += rng.exponential(1 / rate)
        gaps[i] = least + spread * rng.random() + max(arrival - departure, 0.0)
        departure += gaps[i]
    return gaps


@numba.njit
def epidemic(theta, rng, n):
    """For each of n villages of 200 people: the peak of an outbreak, and the cases in all."""
    infection, recovery = theta
    rows = np.empty((n, 2))
    for k in range(n):
        well, ill, peak = 195, 5, 5
        for _ in range(30):
            new = rng.binomial(well, 1 - math.exp(-infection * ill / 200))
            well, ill = well - new, ill + new - rng.binomial(ill, 1 - math.exp(-recovery))
            peak = max(peak, ill)
            if not ill:
                break
        rows[k] = peak, 200 - well
    return rows


#: The function, the rows of the data, and each parameter's truth and bounds.
BOXES = {
    "Ricker": (ricker, 300, {"log_r": (3.8, 2, 6), "sigma": (0.3, 0.02, 1.5), "phi": (10, 1, 40)}),
    "M/G/1": (queue, 500, {"least": (1, 0, 10), "spread": (4, 0, 10), "rate": (0.2, 0.01, 1)}),
    "SIR": (epidemic, 100, {"infection": (0.6, 0.01, 3), "recovery": (0.25, 0.01, 1)}),
}


def case(name, seed, outliers=0.0, **options):
    """Rows, a share of which are wild readings; the model; and the truth."""
    simulate, n, table = BOXES[name]
    rng, truth = np.random.default_rng([seed, 77]), {k: float(v[0]) for k, v in table.items()}
    rows = simulate(np.array(list(truth.values())), rng, n)
    bad = rng.random(n) < outliers
    rows[bad] = rng.uniform(500, 1000, rows[bad].shape)
    bounds = {key: value[1:] for key, value in table.items()}
    return (
        rows,
        ms.Simulator(simulate, noise="rng", names=list(table), bounds=bounds, **options),
        truth,
    )
