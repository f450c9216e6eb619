"""Numerically stable softmax statistics for the Fisher form. Logits are (batch, classes, *positions).

The Fisher form decreases like (1 - max p)³, so even float64 underflows above a logit margin of about 370.
Let p₁ and p₂ be the two largest probabilities. Each small quantity here is p₂ times a factor of order one,
so we compute log p₂ and that factor separately, in float64.
"""

import torch
from torch import Tensor

_MIN_LOG_VALUE = -1e300  # replaces -inf, such as the logit of a masked class, because 0 * inf is NaN
_MIN_NORM = 1e-300  # prevents 0 / 0 for a uniform distribution
_MAX_MARGIN = 1e4  # keeps the mean margin finite if all classes but one are masked at some position
_ASYMPTOTIC_GAP = -40  # below this log(p₂ / p₁), log(1 + x) equals x in float64


def to_float64(values: Tensor) -> Tensor:
    """Cast `values` to float64 on their device, or on the CPU for MPS, which has no float64."""
    return (values.cpu() if values.is_mps else values).double()


def compute_non_padding_mask(logits: Tensor) -> Tensor:
    """Return a (batch, *positions) mask that is False at padding, where every logit is -inf."""
    return logits.amax(1) != -torch.inf


class SoftmaxDistribution:
    """The softmax p of `logits` over dimension 1. Statistics are float64, with shape (batch, *positions)."""

    def __init__(self, logits: Tensor) -> None:
        logits = to_float64(logits.detach())
        self._max_logit, self._top_class = logits.max(1, keepdim=True)
        self._gaps = (logits - self._max_logit).clamp_min(_MIN_LOG_VALUE)  # log(p / p₁)
        other_gaps = self._gaps.scatter(1, self._top_class, -torch.inf)
        self._second_gap = other_gaps.amax(1, keepdim=True)  # log(p₂ / p₁)
        self._ratios = (other_gaps - self._second_gap).exp()  # p / p₂, but 0 at the top class
        self._ratio_sum = self._ratios.sum(1, keepdim=True)  # (1 - p₁) / p₂
        self._log_p1 = -torch.log1p(self._second_gap.exp() * self._ratio_sum)
        self._log_p2 = self._second_gap + self._log_p1
        self._scaled_mean_gap = (self._ratios * self._gaps).sum(1, keepdim=True)  # E_p[gap] / p₂

    @property
    def margin(self) -> Tensor:
        """The largest logit minus the second largest."""
        return -self._second_gap[:, 0]

    @property
    def confidence(self) -> Tensor:
        """The largest probability, p₁."""
        return self._log_p1.exp()[:, 0]

    @property
    def log_error_probability(self) -> Tensor:
        """log(1 - p₁)."""
        return (self._log_p2 + self._ratio_sum.log())[:, 0]

    @property
    def log_entropy(self) -> Tensor:
        """log H, where H = -log p₁ - E_p[gap] is the entropy in nats."""
        is_asymptotic = self._second_gap < _ASYMPTOTIC_GAP
        scaled_top_term = torch.where(is_asymptotic, self._ratio_sum, -self._log_p1 / self._log_p2.exp())
        return (self._log_p2 + (scaled_top_term - self._scaled_mean_gap).log())[:, 0]

    @property
    def energy(self) -> Tensor:
        """The energy score, -logsumexp(logits)."""
        return (self._log_p1 - self._max_logit)[:, 0]

    def compute_entropy_direction(self) -> tuple[Tensor, Tensor]:
        """Return g / ‖g‖ and log ‖g‖, where g = p ⊙ (log p + H) is the gradient of -H at the logits.

        A uniform p gives zeros and -inf.
        """
        scaled_gradient = self._ratios * (self._gaps - self._log_p2.exp() * self._scaled_mean_gap)
        scaled_gradient.scatter_(1, self._top_class, -self._log_p1.exp() * self._scaled_mean_gap)
        scaled_norm = scaled_gradient.square().sum(1, keepdim=True).sqrt()
        direction = scaled_gradient / scaled_norm.clamp_min(_MIN_NORM)
        log_norm = self._log_p2 + scaled_norm.log()
        return direction, log_norm[:, 0]

    def compute_log_variance(self, values: Tensor) -> Tensor:
        """Return log Var_p[values], for `values` in the shape of the logits."""
        values = to_float64(values)
        shifted = values - values.gather(1, self._top_class)
        weighted = self._ratios * shifted
        scaled_mean = weighted.sum(1, keepdim=True)
        scaled_second_moment = (weighted * shifted).sum(1, keepdim=True)
        scaled_variance = scaled_second_moment - self._log_p2.exp() * scaled_mean * scaled_mean
        return (self._log_p2 + scaled_variance.clamp_min(0).log())[:, 0]


class PositionwiseDistribution:
    """An independent softmax at each position. Statistics are float64, with shape (batch,).

    `margin` and `confidence` are means over the positions that are not padding. The entropy, the energy, the
    error probability and the variance are such means multiplied by `scale`.
    """

    def __init__(self, logits: Tensor, scale: int = 1) -> None:
        self._logit_shape = logits.shape
        self._scale = scale
        logits = logits.detach().flatten(2)
        is_valid = compute_non_padding_mask(logits)
        self._per_position = SoftmaxDistribution(logits.masked_fill(~is_valid[:, None], 0).contiguous())
        self._mean_weights = to_float64(is_valid) / to_float64(is_valid.sum(1, keepdim=True))
        self._log_scaled_weights = (scale * self._mean_weights).log()

    @property
    def margin(self) -> Tensor:
        """The mean difference between the two largest logits."""
        return self._average_positions(self._per_position.margin.clamp_max(_MAX_MARGIN))

    @property
    def confidence(self) -> Tensor:
        """The mean of the largest probability."""
        return self._average_positions(self._per_position.confidence)

    @property
    def energy(self) -> Tensor:
        """The scaled mean of -logsumexp(logits)."""
        return self._scale * self._average_positions(self._per_position.energy)

    @property
    def log_error_probability(self) -> Tensor:
        """The log of the scaled mean of 1 - max p."""
        return self._reduce_log_values(self._per_position.log_error_probability)

    @property
    def log_entropy(self) -> Tensor:
        """The log of the scaled mean entropy H."""
        return self._reduce_log_values(self._per_position.log_entropy)

    def compute_entropy_direction(self) -> tuple[Tensor, Tensor]:
        """Return g / ‖g‖ and log ‖g‖, where g is the gradient of -H at all logits of one input."""
        directions, position_log_norms = self._per_position.compute_entropy_direction()
        position_log_norms = position_log_norms + self._log_scaled_weights
        log_norm = (2 * position_log_norms).logsumexp(1) / 2
        relative_norms = (position_log_norms - log_norm.clamp_min(_MIN_LOG_VALUE)[:, None]).exp()
        return directions.mul_(relative_norms[:, None]).view(self._logit_shape), log_norm

    def compute_log_variance(self, values: Tensor) -> Tensor:
        """Return the log of the scaled mean of Var_p[values], for `values` in the shape of the logits."""
        return self._reduce_log_values(self._per_position.compute_log_variance(values.flatten(2)))

    def _average_positions(self, values: Tensor) -> Tensor:
        return (self._mean_weights * values).sum(1)

    def _reduce_log_values(self, log_values: Tensor) -> Tensor:
        """Return the log of the scaled mean of exp(`log_values`) over the positions."""
        return (self._log_scaled_weights + log_values).logsumexp(1)


Distribution = SoftmaxDistribution | PositionwiseDistribution
