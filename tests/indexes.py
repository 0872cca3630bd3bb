"""Making searches of small stores go through their index, which the cost model would otherwise pass over."""

import math
from dataclasses import replace

from framebank.index.ann import costs


def use_the_index(patch, finds_all=False):
    """With `finds_all`, the effort is so large that a small index misses nothing."""

    def chosen_effort(manifest, kind, work, is_loaded):
        effort = costs.scaled_effort(manifest, kind, work)
        everything = {"candidates": 10**6, "lists": 10**6, "margin": math.inf, "unit_margin": math.inf}
        return effort and replace(effort, **everything) if finds_all else effort

    patch.setattr(costs, "chosen_effort", chosen_effort)
