"""One small data set as a batch of one, for the general engine to finish and to check."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from mmd_scale.engine.batch import solving
from mmd_scale.engine.batch.laws import law_for
from mmd_scale.models.base import Model
from mmd_scale.objectives.contamination import Uncontaminated
from mmd_scale.types import Array


def prepared(
    model: Model,
    sample: Array,
    bandwidth: float | None,
    contamination: Uncontaminated,
    rebuild: Callable[[float], Model],
) -> Model | None:
    """The model at the batch's bandwidth, with its start, and with its nodes where they suffice.

    None where the batch adds nothing to the general engine's rule, or cannot serve these rows.
    """
    law = law_for(model)
    if not law or law.suits_the_rule or not solving.LEAST_ROWS <= len(sample) <= solving.MOST_ROWS:
        return None
    with np.errstate(all="ignore"):
        posed = solving.posed(law, sample.T, model.fixed.get("loc", 0.0), bandwidth)
        if not posed.served[0]:
            return None
        found = solving.solved(solving.Losses(law, posed.sets, contamination), posed.starts)
    model = rebuild(bandwidth or float(posed.bandwidth[0]))
    own = contamination.own(found.thetas) if found.sound[0] else posed.starts
    model = model.changed(hints=(law.in_user_units(own, posed.centre, posed.unit),))
    return law.pinned(model) if found.sound[0] else model
