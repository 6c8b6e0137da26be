"""The estimators that sweeps and plots set beside the MMD fit."""

from mmd_scale.baselines.likelihood import mle, moments
from mmd_scale.baselines.medians import median

#: For each, a function from a model to its rule, or to None where it has no form.
BASELINES = {"mle": mle, "moments": moments, "median": median}
