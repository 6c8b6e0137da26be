"""The methods of ``sample`` that users can name."""

from __future__ import annotations

from mmd_scale.posterior.base import Method
from mmd_scale.posterior.methods.bootstrap import PosteriorBootstrap
from mmd_scale.posterior.methods.mcmc import MarkovChains
from mmd_scale.posterior.methods.vi import VariationalFit

METHODS: dict[str, Method] = {
    method.name: method for method in (MarkovChains(), VariationalFit(), PosteriorBootstrap())
}
