"""On random formulas the columns span those of R's model.matrix, or the refusal names the part."""

import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import mmd_scale as ms
from mmd_scale.data.assembly import side_by_side
from mmd_scale.design.design import Design

ATOMS = ["x", "z", "f", "g", "flag", "log(w)", "I(x^2)", "I(z > 0)"]
R = """
table <- read.csv("table.csv", stringsAsFactors = TRUE)
formulas <- readLines("formulas.txt")
for (k in seq_along(formulas)) {
  frame <- model.frame(as.formula(formulas[k]), table)
  columns <- cbind(model.response(frame), model.matrix(terms(frame), frame))
  write.csv(columns, paste0(k, ".csv"), row.names = FALSE)
}
"""


def terms(rng, depth):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(ATOMS)
    if rng.random() < 0.1:
        return f"({terms(rng, depth - 1)})^2"
    sign = rng.choice(["+", "+", "*", ":", "/", "%in%", "-"])
    text = f"{terms(rng, depth - 1)} {sign} {terms(rng, depth - 1)}"
    return f"({text})" if rng.random() < 0.5 else text


@pytest.mark.skipif(not shutil.which("Rscript"), reason="it needs R")
def test_random_formulas(rng, tmp_path):
    table = pd.DataFrame(rng.normal(size=(300, 3)), columns=["y", "x", "z"])
    table["w"], table["flag"] = rng.uniform(1, 9, 300), rng.random(300) < 0.5
    table["f"], table["g"] = rng.choice(list("abc"), 300), rng.choice(list("uv"), 300)
    formulas = [
        f"{rng.choice(['y', 'y - w', '2 * y / w'])} ~ {terms(rng, rng.integers(1, 4))}"
        + rng.choice(["", "", " - 1", " + 0", " + 1"])
        for _ in range(300)
    ]
    table.assign(flag=table.flag.map({True: "TRUE", False: "FALSE"})).to_csv(tmp_path / "table.csv")
    (tmp_path / "formulas.txt").write_text("\n".join(formulas) + "\n")
    subprocess.run(["Rscript", "-"], input=R, text=True, cwd=tmp_path, check=True)
    refused, differing = 0, []
    for k, formula in enumerate(formulas, 1):
        try:
            design = Design.of_formula(formula, table, [])
        except ValueError as error:
            assert "formula" in str(error)
            refused += 1
            continue
        ours = side_by_side(design.columns(table, None))[0]
        ours = design.packing.dense(ours) if design.packing else ours
        ours = np.c_[ours, np.ones((300, int(design.intercept)))]
        theirs = pd.read_csv(tmp_path / f"{k}.csv").to_numpy(float)
        assert ours[:, 0] == pytest.approx(theirs[:, 0])
        ranks = {np.linalg.matrix_rank(each, 1e-7) for each in (ours, theirs, np.c_[ours, theirs])}
        differing += [formula] * (len(ranks) > 1)
    assert not differing and refused < len(formulas) / 2


@pytest.mark.parametrize(
    ("term", "label"),
    [("C(end - start)", "3 days"), ("I(word > 'b')", "word"), ("I(month >= '2024-02')", "month")],
)
def test_terms_of_times_and_of_text_keep_their_meaning_when_saved(rng, term, label):
    start = pd.Series(pd.date_range("2024-01-01", periods=60))
    table = pd.DataFrame(
        {
            "start": start,
            "end": start + pd.to_timedelta(np.resize([1, 3], 60), "D"),
            "month": start.dt.to_period("M"),
            "word": np.resize(["a", "c"], 60),
            "y": rng.normal(size=60),
        }
    )
    fit = ms.fit(table, formula=f"y ~ {term}")
    (column,) = fit.columns
    assert label in column
    saved = fit.to_dict()
    del saved["state"]["model"]["design"]["orders"]  # which fits of version 2 lack
    np.testing.assert_allclose(ms.Fit.from_dict(saved).predict(table), fit.predict(table))
