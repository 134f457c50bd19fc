"""Loss functions."""

import torch

from .elementwise import softplus
from .graph import END, Size, Value
from .movement import product
from .table import Call, decline_unless, lowers

_NONE, _MEAN = 0, 1


def _reduced(losses: Value, reduction: int, weight: Value | None = None) -> Value:
    if weight is not None:
        decline_unless(not weight.requires_grad)
        losses = losses * weight
    if reduction == _NONE:
        return losses
    return losses.reduce("ReduceMean" if reduction == _MEAN else "ReduceSum")


class _Labelled:
    """Scores as [rows, classes], with a label for each row."""

    def __init__(self, scores: Value, labels: Value, weight: Value | None, ignored: Size) -> None:
        decline_unless(labels.rank == scores.rank - 1 and labels.dtype == torch.int64)
        decline_unless(weight is None or not weight.requires_grad)
        sizes = scores.sizes()
        classes = sizes.pop(min(1, scores.rank - 1))
        order = [0, *range(2, scores.rank), 1] if scores.rank > 2 else range(scores.rank)
        self.scores = scores.permute(order).reshape([product(sizes), classes])
        self.labels = labels.flatten()
        self.counts = ~self.labels.equals(ignored)
        # It is a traced size, as when the sequence's length means "no label".
        if isinstance(ignored, Value):
            self.labels, ignored = self.counts.where(self.labels, END), END
        self.ignored = ignored
        self.safe_labels = self.counts.where(self.labels, 0)
        self.weights = None if weight is None else weight.apply("Gather", self.safe_labels)
        self._shape = labels.shape()

    def weighted(self, losses: Value) -> Value:
        return losses if self.weights is None else losses * self.weights

    def reduced(self, losses: Value, reduction: int) -> Value:
        if reduction == _NONE:
            return losses.reshape(self._shape)
        total = losses.reduce("ReduceSum")
        if reduction != _MEAN:
            return total
        return total / self.weighted(self.counts.to(losses.dtype)).reduce("ReduceSum")


@lowers("cross_entropy_loss")
def _cross_entropy(
    c: Call,
    logits: Value,
    labels: Value,
    weight: Value | None,
    reduction: int,
    ignored: Size,
    smoothing: float,
) -> Value:
    rows = _Labelled(logits, labels, weight, ignored)
    inputs = [rows.scores, rows.labels]
    losses = rows.weighted(
        c.graph.ops("ortt::CrossEntropy", inputs, [c.dtype] * 2, ignore_index=rows.ignored)[0]
    )
    if smoothing:
        log_p = rows.scores.apply("LogSoftmax")
        spread = (log_p if weight is None else log_p * weight).reduce("ReduceMean", [1])
        losses = losses * (1 - smoothing) - rows.counts.where(spread, 0) * smoothing
    return rows.reduced(losses, reduction)


@lowers("nll_loss", "nll_loss_nd", "nll_loss2d")
def _nll(
    c: Call, log_p: Value, labels: Value, weight: Value | None, reduction: int, ignored: Size
) -> Value:
    rows = _Labelled(log_p, labels, weight, ignored)
    (rows.safe_labels >= 0).require("Target is out of bounds.", is_index=True)
    picked = rows.scores.apply("GatherElements", rows.safe_labels.unsqueeze(1), axis=1).squeeze(1)
    return rows.reduced(rows.weighted(rows.counts.where(-picked, 0)), reduction)


@lowers("mse_loss")
def _mse(c: Call, x: Value, target: Value, reduction: int) -> Value:
    return _reduced((c.promoted(x) - target) ** 2, reduction)


@lowers("huber_loss")
def _huber(c: Call, x: Value, target: Value, reduction: int, delta: float) -> Value:
    difference = c.promoted(x) - target
    is_far = difference.apply("Abs") >= delta
    # The branch that is not taken must stay finite, or its zero gradient would become NaN.
    near = is_far.where(0, difference) ** 2 * 0.5
    return _reduced(is_far.where((difference.apply("Abs") - delta / 2) * delta, near), reduction)


@lowers("smooth_l1_loss")
def _smooth_l1(c: Call, x: Value, target: Value, reduction: int, beta: float) -> Value:
    if beta == 0:
        return _reduced((c.promoted(x) - target).apply("Abs"), reduction)
    return _huber(c, x, target, reduction, beta) / beta


@lowers("soft_margin_loss")
def _soft_margin(c: Call, x: Value, target: Value, reduction: int) -> Value:
    decline_unless(not target.requires_grad)
    return _reduced(softplus(-x * target), reduction)


@lowers("binary_cross_entropy")
def _binary_cross_entropy(
    c: Call, p: Value, target: Value, weight: Value | None, reduction: int
) -> Value:
    decline_unless(not target.requires_grad and p.dtype == target.dtype)
    ((p >= 0) & (p <= 1)).require("all elements of input should be between 0 and 1")
    ((target >= 0) & (target <= 1)).require("all elements of target should be between 0 and 1")
    fixed = p.detach()
    losses = (target - 1) * (-fixed).apply("ortt::Log1p").maximum(-100) - target * fixed.apply(
        "Log"
    ).maximum(-100)
    # torch bounds the loss and its slope separately, so the slope is not the loss's derivative.
    slope = (fixed - target) / ((1 - fixed) * fixed).maximum(_SLOPE_FLOOR)
    # Where neither bound applies, the plain loss carries the higher derivatives too.
    is_plain = (1 - fixed) * fixed > _SLOPE_FLOOR
    safe = is_plain.where(p, 0.5)
    plain = (target - 1) * (-safe).apply("ortt::Log1p") - target * safe.apply("Log")
    carrier = is_plain.where(plain, p * slope)
    return _reduced(losses.apply("ortt::WithGradientOf", carrier), reduction, weight)


_SLOPE_FLOOR = 9.999999960041972e-13  # 1e-12 in float32.


@lowers("binary_cross_entropy_with_logits")
def _with_logits(
    c: Call, x: Value, target: Value, weight: Value | None, positive: Value | None, reduction: int
) -> Value:
    decline_unless(x.dtype == target.dtype and (positive is None or not positive.requires_grad))
    surprise, share = softplus(-x), target
    if positive is not None:
        share = target * positive
    losses = (1 - target) * x + (surprise if positive is None else surprise * (1 - target + share))
    # The gradient comes from this equivalent formula, since the derivative of the one above suffers
    # from cancellation far below 0.
    carrier = (1 - target) * softplus(x) + share * surprise
    return _reduced(losses.detach().apply("ortt::WithGradientOf", carrier), reduction, weight)


@lowers("ortt::ctc_loss")
def _ctc_loss(
    c: Call, scores: Value, targets: Value, frames: Value, lengths: Value, blank: int, zeroes: bool
) -> Value:
    labels, frames, lengths = (x.to(torch.int64) for x in (targets, frames, lengths))
    if targets.rank == 1:  # The targets of all rows are concatenated.
        total = labels.count()
        lengths.reduce("ReduceSum").equals(total).require("the targets' lengths do not add up")
        starts = lengths.apply("CumSum", c.graph.tensor(0, torch.int64), exclusive=1)
        places = starts.unsqueeze(1) + c.graph.arange(lengths.reduce("ReduceMax"))
        labels = labels.apply("Gather", places.minimum(total - 1))
    options = {"blank": blank, "zero_infinity": int(zeroes)}
    return scores.apply("ortt::CtcLoss", labels, frames, lengths, **options)
