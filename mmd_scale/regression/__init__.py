"""Regression: a law for each row, under a kernel on normal scores or on the response's scale."""

from mmd_scale.regression import frozen as frozen
from mmd_scale.regression.model import Regression as Regression
from mmd_scale.regression.on_response import criterion as criterion  # which register themselves
