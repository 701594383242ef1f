"""What a matrix's inputs say about how its errors matter, as far as there are enough of them to be believed."""

from collections.abc import Iterable

from torch import Tensor

from ..running.watching import Seen
from .products import Products

# An expert's own tokens count for as much as the layer's at about this many.
PRIOR_TOKENS_PER_COLUMN = 1.5
# The share of the correlations that is kept. Other text has other ones, however much of this text there is.
_KEPT_WITH_MANY_TOKENS = 0.9
_KEPT_WITH_NONE = 0.7


def take_hessians(products: Products, prior: Tensor) -> Tensor:
    """Each matrix's second moment, with a mean diagonal of 1. The fewer tokens it saw, the nearer it is to `prior`."""
    hessians, trust = _drawn_toward(prior, products)
    diagonals = hessians.diagonal(dim1=1, dim2=2).clone()
    kept = _KEPT_WITH_NONE + (_KEPT_WITH_MANY_TOKENS - _KEPT_WITH_NONE) * trust
    hessians *= kept[:, None, None]
    hessians.diagonal(dim1=1, dim2=2).copy_(diagonals)
    return hessians


def pooled_moment(tokens: Iterable[Seen], prior: Tensor) -> Tensor:
    """Of all that a layer's experts are given. An expert's own tokens are much like the rest."""
    products = Products(1, prior.device)
    for seen in tokens:
        products.add(seen)
    moments, _ = _drawn_toward(prior, products)
    return moments[0]


def _drawn_toward(prior: Tensor, products: Products) -> tuple[Tensor, Tensor]:
    """The moments, and each one's share in them. One that overflowed has none."""
    tokens = products.tokens
    moments = products.take()
    if moments is None:
        moments = prior.new_zeros(len(tokens), *prior.shape)
    mean_diagonals = moments.diagonal(dim1=1, dim2=2).mean(1)
    is_sound = (mean_diagonals > 0) & mean_diagonals.isfinite()
    trust = tokens / (tokens + PRIOR_TOKENS_PER_COLUMN * len(prior))
    trust = trust.where(is_sound, 0)
    moments *= (trust / mean_diagonals)[:, None, None]
    moments.masked_fill_(~is_sound[:, None, None], 0)
    moments.addcmul_((1 - trust)[:, None, None], prior)
    return moments, trust
