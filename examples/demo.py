"""Newcomb's posterior, the talk's table through the Prefect flow, and a plot: make demo"""

import os
from pathlib import Path

import pandas as pd

import mmd_scale as ms

ROOT = Path(__file__).parent.parent
OUT = ROOT / "out"
# Mean absolute errors of the MLE and of the MMD estimate, from P. Alquier's talk "MMD-Bayes".
PUBLISHED = {
    "clean": ("talk_table", 0.0, 0.0722, 0.0838),
    "2 rows from a Cauchy": ("talk_table_cauchy", 0.02, 0.2349, 0.0953),
    "1 row set to 1,000": ("talk_table", 0.01, 10.018, 0.0903),
}


def newcomb() -> None:
    x = pd.read_csv(ROOT / "examples/newcomb.csv")["passage_time"]
    loc = ms.sample(x).posterior["loc"]
    low, high = loc.quantile([0.025, 0.975]).values
    print("Newcomb's 66 passage times of light, two of them gross outliers")
    print(f"  plain mean     {x.mean():.2f} ± {1.96 * x.sem():.2f}")
    print(f"  MMD posterior  {float(loc.mean()):.2f}, with 95% between {low:.2f} and {high:.2f}")
    ms.plot_fit(ms.fit(x), x).savefig(OUT / "newcomb.png", dpi=130)


def table() -> None:
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "WARNING")
    from mmd_scale import flows
    from mmd_scale.flows import server
    from mmd_scale.runtime import cluster

    print("\nRunning the talk's table as a Prefect flow on a Dask cluster...", flush=True)
    errors, rows = {}, {}
    with server.api(), cluster.local():
        for name in ("talk_table", "talk_table_cauchy"):
            store = flows.sweep(str(ROOT / f"flows/{name}.toml"), str(OUT / f"{name}.zarr"))
            errors[name] = ms.Report(store).errors()["mae"]["loc"]
    for label, (name, epsilon, mle, mmd) in PUBLISHED.items():
        own = errors[name].xs((epsilon, 100), level=("epsilon", "n"))
        rows[label] = {"talk: mle": mle, "talk: mmd": mmd, **own}
    print("\nMean absolute error for N(loc, 1), n = 100, over 200 seeds (each ± 0.005 or more)")
    print(pd.DataFrame(rows).T.round(4).to_string())


if __name__ == "__main__":
    OUT.mkdir(exist_ok=True)
    newcomb()
    table()
    print("\nThe plot is out/newcomb.png.")
    print("For a report: .venv/bin/mmd-scale report out/talk_table.zarr --out out/report.html")
