"""The estimators that sweeps and plots set beside the MMD fit."""

from mmd_scale.baselines.likelihood import mle, moments
from mmd_scale.baselines.medians import median

#: By name, a function that returns the estimator for a model, or None if the model has none.
BASELINES = {"mle": mle, "moments": moments, "median": median}
