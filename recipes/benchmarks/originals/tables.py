"""Rows of measurements, with a class or a number to predict."""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_svmlight_file

from originals.files import member, members, reading, save

MOST = 2000
EMPLOYERS = {
    "private": "Private",
    "self_employed_inc": "Self-emp-inc",
    "self_employed": "Self-emp-not-inc",
    "federal_gov": "Federal-gov",
    "local_gov": "Local-gov",
}
CENSUS = "age employer weight school years marriage job household race sex gain loss hours country income"


def floats(*columns: object) -> np.ndarray:
    return np.column_stack(columns).astype(np.float32)


def clock(hours: pd.Series, harmonics: int) -> list[pd.Series]:
    """The hour as points on circles, so that 23:00 lies next to midnight."""
    return [wave(2 * np.pi * turns * hours / 24) for turns in range(1, harmonics + 1) for wave in (np.sin, np.cos)]


def heart(out: Path, archive: Path) -> None:
    tables = {
        hospital: pd.read_csv(member(archive, f"processed.{hospital}.data"), header=None, na_values="?")
        for hospital in ("cleveland", "hungarian", "va")
    }
    for hospital, table in tables.items():
        # The other four measurements are often missing outside Cleveland, which is the source.
        x = table[[0, 1, 2, 3, 5, 6, 7, 8, 9]].fillna(tables["cleveland"].median())
        save(out / hospital, floats(x), table[13] > 0, seed=0)


def gas(out: Path, archive: Path) -> None:
    for batch in 1, 2, 3, 6, 9:
        x, y = load_svmlight_file(member(archive, f"batch{batch}.dat"), n_features=128, zero_based=False)
        save(out / f"batch{batch:02}", floats(x.toarray()), y.astype(int) - 1, seed=0)


def defects(out: Path, archive: Path) -> None:
    for seed, release in enumerate(["ant-1.7", "jedit-4.1", "lucene-2.4", "poi-3.0", "xalan-2.6", "xerces-1.4"]):
        table = pd.read_csv(member(archive, f"ck/{release}.csv"))
        save(out / release.split("-")[0], floats(np.log1p(table.loc[:, "wmc":"avg_cc"])), table.bug > 0, seed)


def income(out: Path, archive: Path) -> None:
    parts = [member(archive, f"adult.{part}") for part in ("data", "test")]
    table = pd.concat(pd.read_csv(part, names=CENSUS.split(), skipinitialspace=True, comment="|") for part in parts)
    kinds = pd.get_dummies(table[["marriage", "job", "household", "sex"]])
    x = floats(table[["age", "years", "hours"]], np.log1p(table[["gain", "loss"]]), kinds)
    for seed, (domain, employer) in enumerate(EMPLOYERS.items()):
        rows = (table.employer == employer).to_numpy()
        save(out / domain, x[rows], table.income[rows].str.startswith(">"), seed, MOST)


def weather(out: Path, readings: Path, rain: Path) -> None:
    with reading(readings):
        x = np.loadtxt(readings, np.float32, delimiter=",", usecols=range(8))
    with reading(rain):
        y = np.loadtxt(rain, np.int64)
    if len(x) != len(y):
        raise ValueError(f"there are readings for {len(x)} days and labels for {len(y)}")
    for seed, rows in enumerate(np.array_split(np.arange(len(y)), 5)):
        save(out / f"decade{seed + 1}", x[rows], y[rows], seed, MOST)


def posture(out: Path, archive: Path) -> None:
    for seed, (room, (people, letter)) in enumerate(product((1, 2), [("men", "M"), ("women", "F")])):
        trials = members(archive, rf"d{room}p\d+{letter}").values()
        table = np.concatenate([np.loadtxt(trial, delimiter=",", ndmin=2) for trial in trials])
        # Leaves out the time, and the antenna's number, which means a different place in each room.
        x = floats(table[:, [1, 2, 3, 5, 6, 7]])
        save(out / f"room{room}_{people}", x, table[:, 8].astype(int) - 1, seed, MOST)


def wifi(out: Path, archive: Path) -> None:
    for task in "t1t2", "t1t3", "t2t3", "hallway1", "hallway2", "hallway3":
        (out / f"{task}.mat").write_bytes(member(archive, f"DatasetWifi/{task}.mat").read())


def air(out: Path, archive: Path) -> None:
    amounts, conditions = ["SO2", "NO2", "CO", "O3", "RAIN"], ["TEMP", "PRES", "DEWP", "WSPM"]
    seasons = [("winter", (12, 1, 2)), ("summer", (6, 7, 8))]
    for seed, (station, (season, months)) in enumerate(product(["Dingling", "Guanyuan", "Gucheng"], seasons)):
        table = pd.read_csv(member(archive, f"PRSA_Data_{station}_20130301-20170228.csv"))
        table = table[table.month.isin(months)].dropna(subset=["PM2.5", *amounts, *conditions])
        x = floats(np.log1p(table[amounts]), table[conditions], *clock(table.hour, 1))
        save(out / f"{station.lower()}_{season}", x, np.log1p(table["PM2.5"]), seed, MOST)


def bikes(out: Path, archive: Path) -> None:
    hours = pd.read_csv(member(archive, "hour.csv"))
    conditions = ["workingday", "holiday", "weathersit", "temp", "atemp", "hum", "windspeed"]
    seasons = [("winter", 1), ("summer", 3), ("autumn", 4)]
    for seed, (year, (season, code)) in enumerate(product((2011, 2012), seasons)):
        table = hours[(hours.yr == year - 2011) & (hours.season == code)]
        save(out / f"{season}_{year}", floats(*clock(table.hr, 3), table[conditions]), np.log1p(table.cnt), seed, MOST)
