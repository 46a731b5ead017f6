"""Turns runs into a Markdown table."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

from suite import Scores, Trial

Run = tuple[Trial, Scores]
#: Single runs that lose more than this are counted.
LARGE_LOSS = 10


def tabulate(runs: Sequence[Run], by: Sequence[str] = (), columns: Sequence[str] = ()) -> str:
    """A row for each method, or for each of its values of the cells' fields ``by``."""
    rows = grouped(runs, lambda trial: (trial.method, *(getattr(trial.cell, name) for name in by)))
    summaries = {key: summary(group) for key, group in rows.items()}
    columns = columns or list(dict.fromkeys(name for found in summaries.values() for name in found))
    lines = [["method", *by, *columns], ["---"] * (1 + len(by) + len(columns))]
    lines += [[*key, *(found.get(name, "") for name in columns)] for key, found in summaries.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def summary(runs: Sequence[Run]) -> dict[str, str]:
    """Seeds are averaged within a cell and cells within a family, and families count alike."""
    found = {"runs": str(len(runs))}
    for name in dict.fromkeys(name for _, scores in runs for name, x in scores.items() if isinstance(x, float)):
        scored = [(trial, scores[name]) for trial, scores in runs if name in scores]
        cells = [(group[0][0], fmean(x for _, x in group)) for group in grouped(scored, lambda x: x.cell).values()]
        mean = fmean(fmean(x for _, x in group) for group in grouped(cells, lambda x: x.cell.family).values())
        if not name.startswith("gain"):
            found[name] = f"{mean:.{1 if abs(mean) >= 10 else 2 if abs(mean) >= 1 else 3}f}"
            continue
        suffix, harm = name.removeprefix("gain"), runs[0][0].suite.harm
        found[name] = f"{mean:+.1f}"
        found[f"harmed cells{suffix}"] = f"{sum(x < -harm for _, x in cells)} of {len(cells)}"
        found[f"runs that lose over {LARGE_LOSS}{suffix}"] = str(sum(x < -LARGE_LOSS for _, x in scored))
        found[f"worst run{suffix}"] = f"{min(x for _, x in scored):+.1f}"
    return found


def grouped(pairs: Iterable[tuple], key: Callable[[Trial], object]) -> dict:
    groups = defaultdict(list)
    for pair in pairs:
        groups[key(pair[0])].append(pair)
    return groups
