"""The methods of ``sample`` that users can name."""

from __future__ import annotations

from mmd_scale.engine.methods.bootstrap import PosteriorBootstrap
from mmd_scale.engine.methods.mcmc import MarkovChains
from mmd_scale.engine.methods.vi import VariationalFit
from mmd_scale.engine.posterior import Method

METHODS: dict[str, Method] = {
    method.name: method for method in (MarkovChains(), VariationalFit(), PosteriorBootstrap())
}
