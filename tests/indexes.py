"""Making searches of small stores go through their index, which the cost model would otherwise pass over."""

import math
from dataclasses import replace

from framebank.index.ann import costs


def use_the_index(patch, finds_all=False):
    """With `finds_all`, the search is so wide that a small index misses nothing."""

    def chosen_parameters(description, kind, work, is_loaded):
        parameters = costs.scaled_parameters(description, kind, work)
        everything = {"candidates": 10**6, "lists": 10**6, "margin": math.inf, "unit_margin": math.inf}
        return parameters and replace(parameters, **everything) if finds_all else parameters

    patch.setattr(costs, "chosen_parameters", chosen_parameters)
