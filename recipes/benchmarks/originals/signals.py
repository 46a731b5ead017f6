"""Recordings cut into examples: motion, speech, heartbeats and brain waves."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import IO

import numpy as np
from scipy.io import wavfile
from scipy.ndimage import zoom
from scipy.signal import stft

from originals.files import member, members, save

# In MIT's annotation files: the class of each kind of beat that is kept, and the codes that are not events.
BEATS = {1: 0, 2: 0, 3: 0, 5: 1}
SKIP, NOTE = 59, 63


def windows(recording: np.ndarray, length: int, step: int) -> list[np.ndarray]:
    """Cut (time, channels) into pieces of (channels, length)."""
    return [recording[start : start + length].T for start in range(0, len(recording) - length + 1, step)]


def activity(out: Path, archive: Path) -> None:
    spans = np.loadtxt(member(archive, "RawData/labels.txt"), int, ndmin=2)
    for subject in 2, 6, 7, 9, 11, 12, 13, 16, 18, 23:
        # Labels above 6 are the changes from one posture to another.
        own, x, y = spans[(spans[:, 1] == subject) & (spans[:, 2] <= 6)], [], []
        for trial in np.unique(own[:, 0]):
            names = [f"{sensor}_exp{trial:02}_user{subject:02}.txt" for sensor in ("acc", "gyro")]
            recording = np.hstack([np.loadtxt(member(archive, name)) for name in names])
            for label, first, last in own[own[:, 0] == trial, 2:]:
                pieces = windows(recording[first - 1 : last], 128, 64)
                x += pieces
                y += [label - 1] * len(pieces)
        save(out / f"subject{subject:02}", np.array(x, np.float16), y, seed=0)


def spectrogram(file: IO[bytes]) -> np.ndarray:
    """Log power in 32 mel bands, stretched to 32 moments."""
    rate, samples = wavfile.read(file)
    frequencies, _, spectrum = stft(samples / 32768, rate, nperseg=256, noverlap=176)
    corners = np.geomspace(700, 700 + rate / 2, 34) - 700
    bands = np.stack([np.interp(frequencies, corners[band : band + 3], [0, 1, 0]) for band in range(32)])
    power = np.log(bands @ np.abs(spectrum) ** 2 + 1e-10)
    return zoom(power, (1, 32 / power.shape[1]), order=1, mode="nearest")


def speech(out: Path, archive: Path) -> None:
    for speaker in "george", "jackson", "lucas", "nicolas", "theo", "yweweler":
        found = members(archive, rf"recordings/\d_{speaker}_\d+\.wav")
        x = np.array([spectrogram(file) for file in found.values()], np.float16)
        save(out / speaker, x, [int(Path(name).name[0]) for name in found], seed=0)


def millivolts(content: bytes) -> np.ndarray:
    """Both leads of a record in format 212, which packs two signed 12-bit samples into three bytes."""
    first, shared, second = np.frombuffer(content, np.uint8).astype(int).reshape(-1, 3).T
    leads = np.stack([first + (shared & 15) * 256, second + (shared >> 4) * 256])
    return ((leads + 2048) % 4096 - 2048) / 200


def annotations(content: bytes) -> Iterator[tuple[int, int]]:
    """Each event's sample and code. A word holds a code in 6 bits, and the time since the last event in 10."""
    words, time = iter(np.frombuffer(content, "<u2").tolist()), 0
    for word in words:
        code, value = divmod(word, 1024)
        if code == SKIP:
            time += (next(words) * 2**16 + next(words) + 2**31) % 2**32 - 2**31
        elif code == NOTE:
            for _ in range((value + 1) // 2):
                next(words)
        elif code < SKIP:
            time += value
            yield time, code


def ecg(out: Path, archive: Path) -> None:
    for seed, record in enumerate([106, 200, 203, 208, 214, 233]):
        leads = millivolts(member(archive, f"{record}.dat").read())
        events = annotations(member(archive, f"{record}.atr").read())
        beats = [(time, BEATS[code]) for time, code in events if code in BEATS and 96 <= time <= leads.shape[1] - 160]
        x = np.array([leads[:, time - 96 : time + 160] for time, _ in beats]).reshape(-1, 2, 64, 4).mean(-1)
        x -= np.median(x, axis=-1, keepdims=True)
        save(out / f"record{record}", x.astype(np.float16), [label for _, label in beats], seed, most=1400)


def band_powers(piece: np.ndarray) -> np.ndarray:
    """Each electrode's log power in six bands, from a piece sampled at 256 Hz."""
    length = piece.shape[1]
    power = np.abs(np.fft.rfft((piece - piece.mean(1, keepdims=True)) * np.hanning(length))) ** 2
    edges = np.searchsorted(np.fft.rfftfreq(length, 1 / 256), [1, 4, 8, 13, 20, 30, 45])
    return np.log(np.concatenate([power[:, low:high].mean(1) for low, high in pairwise(edges)]))


def eeg(out: Path, archive: Path) -> None:
    for seed, subject in enumerate("abcd"):
        x, y = [], []
        for label, state in enumerate(["relaxed", "neutral", "concentrating"]):
            for file in members(archive, rf"original_data/subject{subject}-{state}-\d\.csv").values():
                pieces = windows(np.loadtxt(file, delimiter=",", skiprows=1, usecols=(1, 2, 3, 4)), 192, 192)
                x += map(band_powers, pieces)
                y += [label] * len(pieces)
        save(out / f"subject_{subject}", np.array(x, np.float32), y, seed)
