"""Which rows to label, and the offsets and the temperature that their labels make likeliest."""

import torch
import torch.nn.functional as F
from torch import Tensor


def spread_rows(logits: Tensor, count: int) -> Tensor:
    """That many rows, evenly spaced among all rows sorted by their predicted class and then by its margin.

    Such a sample is stratified, so it shows the prior as well as where each boundary should lie.
    """
    count = min(count, len(logits))
    top = logits.topk(2)
    by_margin = (top.values[:, 0] - top.values[:, 1]).argsort(stable=True)
    order = by_margin[top.indices[by_margin, 0].argsort(stable=True)]
    chosen = order[((torch.arange(count) + 0.5) * (len(order) / max(count, 1))).long()]
    # In no order, for a person who labels only the first few.
    return chosen[torch.randperm(count, generator=torch.Generator().manual_seed(0))]


def likeliest_move(
    logits: Tensor, labels: Tensor, deviation: Tensor | float, direction: Tensor
) -> tuple[float, Tensor]:
    """The factor and the offsets at the posterior's mode, for the model ``softmax(factor * (logits + offsets))``.

    The prior has ``offsets = deviation * e + a * direction``, where e, a and the factor's log are standard normal.
    """
    with torch.inference_mode(False), torch.enable_grad():
        logits, direction, labels = logits.double().clone(), direction.double().clone(), labels.clone()
        deviation = torch.as_tensor(deviation, dtype=torch.float64).clone()
        values = torch.zeros(2 + logits.shape[1], dtype=torch.float64, requires_grad=True)
        optimizer = torch.optim.LBFGS([values], max_iter=100, line_search_fn="strong_wolfe")

        def move() -> tuple[Tensor, Tensor]:
            return values[0].clamp(-10, 10).exp(), deviation * values[2:] + values[1] * direction

        def objective() -> Tensor:
            optimizer.zero_grad()
            factor, offsets = move()
            loss = F.cross_entropy(factor * (logits + offsets), labels, reduction="sum") + values.square().sum() / 2
            loss.backward()
            return loss

        optimizer.step(objective)
        factor, offsets = move()
    return factor.item(), offsets.detach().float()
