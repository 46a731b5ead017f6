import torch
import torch.nn.functional as F

from lightning_ctc.metrics import ImportanceWeightedAccuracy, InformationMaximization, NeighborhoodDensity


def test_label_free_scores_equal_their_definitions():
    logits, labels = 2 * torch.randn(40, 3), torch.arange(40) % 3
    p = logits.softmax(1)
    information, density, weighted = (
        InformationMaximization(),
        NeighborhoodDensity(),
        ImportanceWeightedAccuracy([0.7, 0.2, 0.1]),
    )
    for part in (slice(0, 15), slice(15, 40)):
        information.update(logits[part])
        density.update(logits[part])
        weighted.update(logits[part], labels[part])
    torch.testing.assert_close(information.compute(), (p * (p / p.mean(0)).log()).sum(1).mean())
    others = [(F.cosine_similarity(p[i], torch.cat([p[:i], p[i + 1 :]])) / 0.05).softmax(0) for i in range(40)]
    torch.testing.assert_close(density.compute(), torch.stack([-(q * q.log()).sum() for q in others]).mean())
    recalls = torch.stack([(logits[labels == c].argmax(1) == c).float().mean() for c in range(3)])
    torch.testing.assert_close(weighted.compute(), recalls @ torch.tensor([0.7, 0.2, 0.1]))
