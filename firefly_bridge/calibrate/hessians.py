"""What a matrix's inputs say about how its errors matter."""

import math

import torch
from torch import Tensor

from ..running.modules import linear
from ..running.runner import Seen

PRIOR_TOKENS_PER_COLUMN = 1.5


def hessian(seen: list[Seen], prior: Tensor) -> Tensor:
    """The inputs' second moment, scaled to a mean diagonal of 1 and drawn toward the data-free importance.

    The fewer tokens a matrix saw, the nearer it is to that diagonal, for which feedback does nothing.
    """
    columns = len(prior)
    moment = torch.zeros(columns, columns, device=prior.device)
    sum_of_squares = 0.0
    sum_of_fourths = 0.0
    for rows, shares in seen:
        # Tempered, so that a few loud tokens don't make up the whole estimate.
        loudness = rows.float().norm(dim=1).clamp(min=1e-20)  # [tokens]
        weighted = (rows * (shares / loudness).sqrt()[:, None]).T.contiguous()  # [columns, tokens]
        moment += linear(weighted, weighted)
        sum_of_squares += shares.square().sum().item()
        sum_of_fourths += shares.pow(4).sum().item()
    mean_diagonal = moment.diagonal().mean().item()
    if not 0 < mean_diagonal < math.inf:
        return prior.diag()
    effective_tokens = sum_of_squares**2 / sum_of_fourths  # A token with a small router weight is worth less than one.
    trust = effective_tokens / (effective_tokens + PRIOR_TOKENS_PER_COLUMN * columns)
    moment *= trust / mean_diagonal
    moment.diagonal().add_((1 - trust) * prior)
    return moment
