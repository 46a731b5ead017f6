"""A trained model, a few labelled rows and unknown classes, on the wide benchmark's families."""

import torch
from families import CELLS, GROUPS, make_pair
from scoring import accuracy
from suite import Scores, Suite, Trial
from torch import Tensor
from torch.utils.data import TensorDataset
from torchmetrics.functional.classification import binary_auroc
from wide import BATCH, Network, batches, count_classes

from lightning_ctc import DomainAdaptation, adapt_model

LABELS_A_CLASS = 3


def trained(trial: Trial) -> Scores:
    source, (rows, truth) = (own.tensors for own in make_pair(trial.data, trial.cell, trial.seed))
    model = Network(trial.cell.family, rows[0], count_classes(source[1], truth), trial.seed).fitted(source)
    before, given = model.logits(rows), batches(source) if trial.method == "with_source" else None
    result = adapt_model(model.layers, TensorDataset(rows), source=given, batch_size=BATCH, progress_bar=False)
    before, after = (accuracy(logits.argmax(1), truth) for logits in (before, result.model(rows)))
    return {"gain": after - before, "accuracy": after}


def labelled(trial: Trial) -> Scores:
    """Scored on the rows that were not labelled. Here "none" is plain training, with those rows repeated."""
    source, (rows, truth) = (own.tensors for own in make_pair(trial.data, trial.cell, trial.seed))
    order = torch.randperm(len(truth), generator=torch.Generator().manual_seed(trial.seed))
    chosen = torch.cat([order[truth[order] == label][:LABELS_A_CLASS] for label in truth.unique()])
    few, others = (rows[chosen], truth[chosen]), ~torch.isin(torch.arange(len(order)), chosen)
    if not others.any():
        return {}
    model = Network(trial.cell.family, rows[0], count_classes(source[1], truth), trial.seed)
    if trial.method == "none":
        copies = max(1, round(len(source[1]) / 5 / len(chosen)))
        model.fitted([torch.cat([part, *[own] * copies]) for part, own in zip(source, few, strict=True)])
    else:
        model.fitted(source, DomainAdaptation(TensorDataset(rows), batch_size=BATCH, labelled_target=batches(few)))
    return trial.with_gain({"accuracy": accuracy(model.logits(rows[others]).argmax(1), truth[others])})


def unknown(trial: Trial) -> Scores:
    """The last 30% of the classes leave the source. Accuracy is on the others."""
    source, (rows, truth) = (own.tensors for own in make_pair(trial.data, trial.cell, trial.seed))
    classes = count_classes(source[1], truth)
    known = classes - round(0.3 * classes)
    if known < 2 or not (is_new := truth >= known).any():
        return {}
    adapt = None
    if trial.method != "none":
        adapt = DomainAdaptation(TensorDataset(rows), batch_size=BATCH, unknown_classes=True)
    model = Network(trial.cell.family, rows[0], known, trial.seed)
    logits = model.fitted([part[source[1] < known] for part in source], adapt).logits(rows)
    scores = {"accuracy": accuracy(logits[~is_new].argmax(1), truth[~is_new])}
    if adapt is None:
        return scores | {"AUROC": auroc(-logits.log_softmax(1).amax(1), is_new)}
    error = abs(adapt.unknown_share - float(is_new.float().mean()))
    return trial.with_gain(scores | {"AUROC": auroc(adapt.unknown_score(logits), is_new), "share's error": error})


def auroc(scores: Tensor, is_new: Tensor) -> float:
    # By rank, as torchmetrics would squash other scores until they tie.
    return float(binary_auroc(scores.argsort().argsort() / len(scores), is_new.long()))


SUITES = [
    Suite("trained", "`adapt_model` after plain training", CELLS, ("with_source", "without_source"), trained, GROUPS),
    Suite("labelled", "three target labels a class, in training", CELLS, ("labelled_target", "none"), labelled, GROUPS),
    Suite(
        "unknown", "a target with classes that the source lacks", CELLS, ("unknown_classes", "none"), unknown, GROUPS
    ),
]
