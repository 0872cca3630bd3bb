"""LAFF's starting weights, fitted in closed form. On a few hundred videos that does better than gradient steps.

docs/results.md says which data chose the constants.
"""

import torch
import torch.nn.functional as F

from framebank.heads.retrieval.laff import Laff, Transform

# A direction in which a clip's captions vary this many times as much as on average is damped by half.
_HALVED_AT = 10
_RIDGE = 1
_REGRESSION_SHARE = 0.3
# The mean of this many clips is shrunk by half towards zero; that of more clips, by less.
_FEW_CLIPS = 5


def fit_start(head: Laff, videos: list[torch.Tensor], texts: list[torch.Tensor], clip_of: torch.Tensor) -> None:
    """Centre an untrained head's inputs, and with a `fitted` start also set its projections.

    `videos` has each feature's mean unit row of some clips, and `texts` each encoder's embeddings of their captions.
    """
    if head.settings.start == "random":
        return
    video_transforms, text_transforms = (
        [transform for transform in tower.transforms if isinstance(transform, Transform)]
        for tower in (head.video, head.text)
    )
    trust = len(videos[0]) / (len(videos[0]) + _FEW_CLIPS)
    for transform, values in zip(
        video_transforms + text_transforms, videos + list(map(F.normalize, texts)), strict=True
    ):
        transform.centre.copy_(trust * values.mean(0))
    if head.settings.start != "fitted":
        return

    described = videos[0].new_zeros(len(videos[0]), video_transforms[0].linear.out_features)
    for transform, values in zip(text_transforms, texts, strict=True):
        if space := transform.zero_shot_space:
            centred = transform.centred(values)
            means = described[:, space].index_add(0, clip_of, centred) / clip_of.bincount()[:, None]
            transform.linear.weight[space] = _damping(centred - means[clip_of], len(centred) - len(means))
            described[:, space] = F.normalize(means)

    inputs = [transform.centred(values) for transform, values in zip(video_transforms, videos, strict=True)]
    unexplained = described.clone()
    for transform, values in zip(video_transforms, inputs, strict=True):
        if space := transform.zero_shot_space:
            unexplained[:, space] -= values
    weights = _REGRESSION_SHARE * _ridge_regression(torch.cat(inputs, 1), unexplained, _RIDGE * len(inputs))
    for transform, feature_weights in zip(
        video_transforms, weights.split([values.shape[1] for values in inputs]), strict=True
    ):
        transform.linear.weight.copy_(feature_weights.T)


def _damping(deviations: torch.Tensor, degrees_of_freedom: int) -> torch.Tensor:
    """Return the matrix whose product, added to a text, damps the directions in which one clip's captions differ.

    Such directions say how a caption is worded and not what it describes (within-class covariance normalisation).
    """
    dim, scatter = deviations.shape[1], deviations.T @ deviations
    identity = torch.eye(dim, device=scatter.device)
    # Few captions span few directions, which would all seem to vary much.
    trust = degrees_of_freedom / (degrees_of_freedom + dim)
    return torch.linalg.inv(identity + trust * dim * scatter / (_HALVED_AT * scatter.trace() + 1e-6)) - identity


def _ridge_regression(inputs: torch.Tensor, targets: torch.Tensor, ridge: float) -> torch.Tensor:
    """Return the weights, as input dim x target dim, by the dual form, since there are few examples."""
    kernel = inputs @ inputs.T + ridge * torch.eye(len(inputs), device=inputs.device)
    return inputs.T @ torch.linalg.solve(kernel, targets)
