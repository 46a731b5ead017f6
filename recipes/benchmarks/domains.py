"""Several sources, several targets, and a boosted model on tables beside skada and QuaPy."""

import time
from statistics import fmean

import numpy as np
import torch
from families import CONDITIONS, FAMILIES, make_pair, read
from sampling import skew_common_classes
from scoring import accuracy
from sklearn.ensemble import HistGradientBoostingClassifier
from suite import Cell, Scores, Suite, Trial
from torch import Tensor
from torch.utils.data import TensorDataset
from wide import BATCH, Network, count_classes

from lightning_ctc import DomainAdaptation
from lightning_ctc.linear import PriorCorrectedClassifier
from lightning_ctc.policy.config import Config

TABLES = ("heart", "gas", "defects", "income", "weather", "eeg", "posture")


def four_domains(trial: Trial, sources: int) -> list[tuple[Tensor, ...]]:
    """A family's first four by name, if it has so many. The sources come first, and each target is skewed anew."""
    family = FAMILIES[trial.cell.family]
    names = sorted(path.stem for path in (trial.data / family.folder).iterdir() if path.suffix == ".npz")[:4]
    if len(names) < 4:
        return []
    domains = [read(trial.data, family, name) for name in names]
    pairs = [
        (x if place < sources else skew_common_classes(x, 10 * trial.seed + place)).tensors
        for place, x in enumerate(domains)
    ]
    rows = torch.cat([x for x, _ in pairs[:sources]])
    spread, mean = torch.std_mean(rows, [dim for dim in range(rows.ndim) if dim != 1], keepdim=True)
    return [((x - mean) / spread.where(spread > 0, 1) if family.scaled else x, y) for x, y in pairs]


def network(trial: Trial, domains: list[tuple[Tensor, ...]]) -> Network:
    return Network(trial.cell.family, domains[0][0][0], count_classes(*(y for _, y in domains)), trial.seed)


def sources(trial: Trial) -> Scores:
    if not (domains := four_domains(trial, 3)):
        return {}
    named = [(x, y, torch.full_like(y, place)) for place, (x, y) in enumerate(domains[:3])]
    (rows, truth), adapt = domains[3], None
    if trial.method != "none":
        site = None if trial.method == "pooled" else lambda batch: batch[2]
        adapt = DomainAdaptation(TensorDataset(rows), batch_size=BATCH, source_domain=site)
        adapt.config = Config(between_sources=float(trial.method == "between_sources"))
    model = network(trial, domains).fitted([torch.cat(parts) for parts in zip(*named, strict=True)], adapt)
    return trial.with_gain({"accuracy": accuracy(model.logits(rows).argmax(1), truth)})


def targets(trial: Trial) -> Scores:
    if not (domains := four_domains(trial, 1)):
        return {}
    each, start = {str(place): TensorDataset(x) for place, (x, _) in enumerate(domains[1:])}, time.process_time()
    if trial.method == "none":
        models = 3 * [network(trial, domains).fitted(domains[0])]
    elif trial.method == "one_fit":
        network(trial, domains).fitted(domains[0], adapt := DomainAdaptation(each, batch_size=BATCH))
        models = [adapt.for_target(name).model for name in each]
    else:
        models = [
            network(trial, domains).fitted(domains[0], DomainAdaptation(x, batch_size=BATCH)) for x in each.values()
        ]
    seconds = time.process_time() - start
    scores = [accuracy(model.logits(x).argmax(1), y) for model, (x, y) in zip(models, domains[1:], strict=True)]
    return trial.with_gain({"accuracy": fmean(scores), "seconds": seconds})


def tables(trial: Trial) -> Scores:
    (x, y), (rows, truth) = ([x.numpy() for x in own.tensors] for own in make_pair(trial.data, trial.cell, trial.seed))
    model, method = HistGradientBoostingClassifier(max_iter=50, random_state=trial.seed), trial.method
    shares = (truth[:, None] == np.unique(y)).mean(0)

    def prior_error(prior: np.ndarray) -> Scores:
        return {"prior L1": float(np.abs(prior - shares).sum())}

    if method.startswith("quapy"):
        from quapy.method.aggregative import EMQ, KDEyML

        return prior_error((EMQ if method == "quapy_em" else KDEyML)(model).fit(x, y).predict(rows))
    if method == "ours":
        model = PriorCorrectedClassifier(model).fit(x, y, X_target=rows)
        lower, upper = model.target_prior_interval_.T
        scores = prior_error(model.target_prior_) | {"covered": float(np.mean((lower <= shares) & (shares <= upper)))}
        return trial.with_gain({"accuracy": 100 * model.score(rows, truth)} | scores)
    if method.startswith("skada"):
        import skada

        adapter = skada.CORALAdapter() if method == "skada_coral" else skada.LinearOTMappingAdapter(reg=1e-4)
        both, domain = np.concatenate([x, rows], dtype=float), np.repeat([1, -2], [len(x), len(rows)])
        x, rows = np.split(adapter.fit_transform(both, np.append(y, [-1] * len(rows)), sample_domain=domain), [len(x)])
    return trial.with_gain({"accuracy": 100 * model.fit(x, y).score(rows, truth)})


WHOLE = [Cell(name) for name in FAMILIES]
SUITES = [
    Suite("sources", "three sources, one target", WHOLE, ("defaults", "none", "pooled", "between_sources"), sources),
    Suite("targets", "one source, three targets", WHOLE, ("one_fit", "none", "three_fits"), targets),
    Suite(
        "tables",
        "`PriorCorrectedClassifier` around gradient boosting; the peers need `pip install skada quapy`",
        [Cell(name, FAMILIES[name].pairs.split()[0], kind) for name in TABLES for kind in CONDITIONS],
        ("ours", "none", "skada_coral", "skada_transport", "quapy_em", "quapy_kdey"),
        tables,
    ),
]
