"""Adding up the scores of several scorers. A score of -inf marks an item that a scorer lacks."""

import numpy as np

SECOND_STAGE_WEIGHT = 0.6
RANGE_RANK = 100
"""The range of the models' scores, which a user's scorer is scaled to, reaches at least down to this rank."""
# Where the models tie, or differ only by rounding, a user's scorer still decides.
_LEAST_RANGE = 0.01


def fused(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted sum of one query's scores, which are scorers x items.

    Scorers score on different levels, so a sum over fewer of them would sink or lift an item. Such an item is instead
    ranked among the items with the most scores, by the scorers that have both. An item that no scorer has gets -inf.
    """
    scores, weights = scores[weights > 0], weights[weights > 0]
    has = np.isfinite(scores)
    if has.all():
        # Not by BLAS, which rounds equal columns differently.
        return (weights[:, None] * scores).sum(0)

    def sum_over(scorers: np.ndarray, items: np.ndarray) -> np.ndarray:
        return weights[scorers] @ scores[np.ix_(scorers, items)] * (weights.sum() / weights[scorers].sum())

    # A group is the items that the same scorers have.
    scorers_of_group, group_of_item = np.unique(has.T, axis=0, return_inverse=True)
    fullest_group = np.lexsort((np.bincount(group_of_item), scorers_of_group @ weights))[-1]
    fullest = group_of_item == fullest_group
    sums = np.full(scores.shape[1], -np.inf)
    if not has.any():
        return sums
    sums[fullest] = sum_over(scorers_of_group[fullest_group], fullest)
    for group, scorers in enumerate(scorers_of_group):
        items, shared = group_of_item == group, scorers & scorers_of_group[fullest_group]
        if group == fullest_group or not scorers.any():
            continue
        if shared.any():
            sums[items] = _matched_by_rank(sum_over(shared, items), sum_over(shared, fullest), sums[fullest])
        else:
            sums[items] = _standardised_to(sum_over(scorers, items), sums[fullest])
    return sums


def with_bonuses(
    of_models: np.ndarray, of_scorers: np.ndarray, weights: np.ndarray, least_range: float = _LEAST_RANGE
) -> np.ndarray:
    """Add the scores of words or users' scorers, which are scorers x items, to the models' scores for one query.

    Cosines differ by hundredths, which a score of 1 would swamp. So a scorer's 1 is worth the range of the models'
    scores: from their best down to the lowest of their `RANGE_RANK` best and of the scorer's hits. With a weight of 1,
    the scorer's best hit thus at least ties with the models' best if that is no hit, however large the store is. The
    range does not depend on which other items are candidates, so neither `top` nor an index changes a score.
    A hit that no model has, such as a sound file, starts from the bottom of the range.
    """
    is_stored, sums = np.isfinite(of_models), of_models.copy()
    leading = np.sort(of_models[is_stored])[-RANGE_RANK:] if is_stored.any() else np.zeros(1)
    for scores, weight in zip(of_scorers, weights, strict=True):
        lowest = of_models[is_stored & (scores > 0)].min(initial=leading[0])
        sums[np.isneginf(sums) & (scores > 0)] = lowest
        sums += weight * max(leading[-1] - lowest, least_range) * scores
    return sums


def _matched_by_rank(partial: np.ndarray, others_partial: np.ndarray, others_full: np.ndarray) -> np.ndarray:
    """Turn partial scores into full ones, given other items that have both.

    An item whose partial score is above that of n of the others gets a full score above that of n of them.
    """
    known, full = np.sort(others_partial), np.sort(others_full)
    return np.interp(partial, known, full) + (partial - np.clip(partial, known[0], known[-1]))


def _standardised_to(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Give scores the mean and standard deviation of others, where no scorer has both. A lone score stays."""
    if not (scores.std() and others.std()):
        return scores
    return others.mean() + (scores - scores.mean()) * (others.std() / scores.std())


def rescored(first: np.ndarray, second: np.ndarray, depth: int) -> np.ndarray:
    """Blend second-stage scores into those of each query's `depth` best items.

    Both arrays are queries x items, and of equal items the later one comes first. In `first`, -inf marks an item that
    is not a candidate, and in `second` one that the second stage lacks, which keeps its place among the others.
    Items past `depth` stay behind the rest, in their old order.
    """
    past_depth = np.argsort(first, axis=1, kind="stable")[:, :-depth] if first.shape[1] > depth else None
    is_past_depth = np.zeros(first.shape, bool)
    if past_depth is not None:
        np.put_along_axis(is_past_depth, past_depth, True, axis=1)
    blended = SECOND_STAGE_WEIGHT * second.astype(float) + (1 - SECOND_STAGE_WEIGHT) * first
    is_rescored = np.isfinite(first) & ~is_past_depth
    for query in np.flatnonzero((is_rescored & np.isneginf(second)).any(1)):
        items, weights = is_rescored[query], np.array([1 - SECOND_STAGE_WEIGHT, SECOND_STAGE_WEIGHT])
        blended[query, items] = fused(np.stack([first[query, items], second[query, items]]), weights)
    if past_depth is None:
        return blended
    lowest_blended = np.where(is_past_depth | np.isinf(first), np.inf, blended).min(1, keepdims=True)
    best_past_depth = np.take_along_axis(first, past_depth[:, -1:], 1)
    # Lower the items past the depth just enough to stay behind. fmin ignores the NaN of inf - inf.
    with np.errstate(invalid="ignore"):
        return np.where(is_past_depth, first + np.fmin(0, lowest_blended - best_past_depth - 1e-4), blended)
