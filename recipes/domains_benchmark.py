"""Several sources, several targets, and a boosted model on tables beside skada and QuaPy.

    python recipes/domains_benchmark.py DATA sources targets
    pip install skada quapy && python recipes/domains_benchmark.py DATA tables

The first two take the first four domains, by name, of each family that has so many. docs/results.md describes DATA.
Target labels only score the result.
"""

import argparse
import logging
import time
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset
from wide_benchmark import HARM, FamilyNetwork
from wide_data import CONDITIONS, FAMILIES, make_pair, read, skew_common_classes

from lightning_ctc import DomainAdaptation
from lightning_ctc.linear import PriorCorrectedClassifier
from lightning_ctc.policy.config import Config

TABLES = ("heart", "gas", "defects", "income", "weather", "eeg", "posture")
BETWEEN_SOURCES = 1.0


def four_domains(root: Path, name: str, sources: int, seed: int) -> list[tuple[Tensor, ...]]:
    """The sources come first. Each target is skewed in an order of its own."""
    family = FAMILIES[name]
    domains = [read(root, family, path.stem) for path in sorted((root / family.folder).glob("*.npz"))[:4]]
    if len(domains) < 4:
        return []
    pairs = [
        (x if place < sources else skew_common_classes(x, 10 * seed + place)).tensors for place, x in enumerate(domains)
    ]
    rows = torch.cat([x for x, _ in pairs[:sources]])
    spread, mean = torch.std_mean(rows, [dim for dim in range(rows.ndim) if dim != 1], keepdim=True)
    return [((x - mean) / spread.where(spread > 0, 1) if family.scaled else x, y) for x, y in pairs]


def fit(name: str, domains: list[Any], source: TensorDataset, adapt: Any, seed: int) -> tuple[FamilyNetwork, float]:
    torch.manual_seed(seed)
    family, start = FAMILIES[name], time.process_time()
    model = FamilyNetwork(family.layers(source[0][0]), 1 + max(int(y.max()) for _, y in domains), family.steps)
    L.Trainer(max_steps=family.steps, accelerator="cpu", callbacks=adapt, barebones=True).fit(
        model, DataLoader(source, 64, shuffle=True, drop_last=True)
    )
    return model, time.process_time() - start


def accuracy(model: Any, rows: Tensor, labels: Tensor) -> float:
    with torch.no_grad():
        return 100 * float((model.eval().layers(rows).argmax(1) == labels).float().mean())


def sources(root: Path, name: str, seed: int) -> dict[str, list[float]]:
    if not (domains := four_domains(root, name, 3, seed)):
        return {}
    source = TensorDataset(
        *map(torch.cat, zip(*((x, y, torch.full_like(y, i)) for i, (x, y) in enumerate(domains[:3])), strict=True))
    )
    target, named = TensorDataset(domains[3][0]), {"source_domain": lambda batch: batch[2]}
    methods = {
        "none": None,
        "pooled": DomainAdaptation(target, batch_size=64),
        "matched between sources": DomainAdaptation(target, batch_size=64, **named),
    }
    methods["matched between sources"].config = Config(between_sources=BETWEEN_SOURCES)
    return {key: [accuracy(fit(name, domains, source, adapt, seed)[0], *domains[3])] for key, adapt in methods.items()}


def targets(root: Path, name: str, seed: int) -> dict[str, list[float]]:
    if not (domains := four_domains(root, name, 1, seed)):
        return {}
    source, each = TensorDataset(*domains[0]), {str(i): TensorDataset(x) for i, (x, _) in enumerate(domains[1:])}
    plain, adapt = fit(name, domains, source, None, seed)[0], DomainAdaptation(each, batch_size=64)
    seconds = fit(name, domains, source, adapt, seed)[1]
    apart = [fit(name, domains, source, DomainAdaptation(own, batch_size=64), seed) for own in each.values()]
    return {
        "none": [accuracy(plain, *own) for own in domains[1:]],
        "one fit": [accuracy(adapt.for_target(key).model, *own) for key, own in zip(each, domains[1:], strict=True)],
        "three fits": [accuracy(model, *own) for (model, _), own in zip(apart, domains[1:], strict=True)],
        "seconds, one fit": [seconds],
        "seconds, three fits": [sum(own for _, own in apart)],
    }


def tables(root: Path, name: str, seed: int) -> dict[str, list[float]]:
    import quapy.method.aggregative as quapy
    import skada

    found, family = defaultdict[str, list[float]](list), FAMILIES[name]
    boosted = HistGradientBoostingClassifier(max_iter=50, random_state=seed)
    for condition in CONDITIONS if name in TABLES else ():
        (x, y), (rows, truth) = (
            [x.numpy() for x in own.tensors]
            for own in make_pair(root, family, family.pairs.split()[0], condition, seed)
        )
        ours = PriorCorrectedClassifier(boosted).fit(x, y, X_target=rows)
        found["none"].append(100 * ours.estimator_.score(rows, truth))
        found["ours"].append(100 * ours.score(rows, truth))
        both, domain = np.concatenate([x, rows], dtype=float), np.repeat([1, -2], [len(x), len(rows)])
        for key, adapter in (
            ("skada's CORAL", skada.CORALAdapter()),
            ("skada's linear transport", skada.LinearOTMappingAdapter(reg=1e-4)),
        ):
            moved = adapter.fit_transform(both, np.append(y, [-1] * len(rows)), sample_domain=domain)
            found[key].append(100 * clone(boosted).fit(moved[: len(x)], y).score(moved[len(x) :], truth))
        if condition == "balance only":
            shares = (truth[:, None] == ours.classes_).mean(0)
            priors = {"ours": ours.target_prior_}
            priors |= {
                f"QuaPy's {key}": kind(clone(boosted)).fit(x, y).predict(rows)
                for key, kind in (("EM", quapy.EMQ), ("KDEy", quapy.KDEyML))
            }
            found |= {f"prior L1, {key}": [float(np.abs(prior - shares).sum())] for key, prior in priors.items()}
    return found


def main() -> None:
    parts = {part.__name__: part for part in (sources, targets, tables)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    for part in options.parts:
        results = defaultdict[str, list[float]](list)
        for name in options.families:
            for key, values in (found := parts[part](options.data, name, options.seed)).items():
                results[key] += values
            if found:
                print(
                    f"{part}, {name}:", *(f"{key} {np.mean(values):.2f};" for key, values in found.items()), flush=True
                )
        for key, values in results.items():
            is_score = not key.startswith(("seconds", "prior"))
            harmed = (
                f", {(np.subtract(values, results['none']) < -HARM).sum()} of {len(values)} harmed" if is_score else ""
            )
            print(f"{part}: {key} {np.mean(values):.3f}{harmed}", flush=True)


if __name__ == "__main__":
    main()
