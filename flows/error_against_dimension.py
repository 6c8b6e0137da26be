"""A sweep for each dimension, and their errors together: error_against_dimension.py FOLDER"""

import re
import sys
from pathlib import Path

import pandas as pd

import mmd_scale as ms
from mmd_scale import flows

if __name__ == "__main__":
    folder, errors = Path(sys.argv[1]), {}
    folder.mkdir(parents=True, exist_ok=True)
    template = Path(__file__).with_suffix(".toml").read_text()
    for d in (1, 4, 16, 64):
        config = folder / f"{d}.toml"
        config.write_text(re.sub(r"dimension = \d+", f"dimension = {d}", template))
        errors[d] = (
            ms.Report(flows.sweep(str(config), str(folder / f"{d}.zarr"))).main_table().iloc[0]
        )
    table = pd.DataFrame(errors).T.rename_axis("dimension")
    print(table)
    axes = table.plot(loglog=True, marker="o", ylabel="RMSE of loc")
    axes.figure.savefig(folder / "errors.png", bbox_inches="tight")
