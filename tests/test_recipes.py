"""Each example runs for a few steps, on data made here. The image configs are in app/test_recipes.py."""

import gzip
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers import ROOT, without_verdicts


@pytest.fixture
def run(monkeypatch, capsys):
    def run_script(name, *arguments):
        monkeypatch.syspath_prepend(ROOT / "recipes")
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        monkeypatch.setattr("logging.disable", lambda level: None)
        monkeypatch.setenv("PL_GLOBAL_SEED", "0")
        with without_verdicts():
            runpy.run_path(str(ROOT / "recipes" / name), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def numbers(pattern, text):
    return [float(value) for value in re.findall(pattern, text)]


def separable(rows, width, classes, seed=0):
    labels = np.arange(rows) % classes
    return 4 * np.eye(width)[labels] + np.random.default_rng(seed).uniform(size=(rows, width)), labels


@pytest.mark.parametrize("name", ["drop_in.py", "plain_loss.py"])
def test_the_short_scripts_adapt(run, name):
    assert numbers(r"Target accuracy: ([\d.]+)%", run(name))[0] > 90


def test_the_text_model(run):
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "awful", "poor", "terrible", "disappointment"]
    words += ["wonderful", "delight", "great", "lovely"]
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained("tiny")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    encoder = BertModel(BertConfig(vocab_size=13, hidden_dropout_prob=0, **sizes))
    # Without positions, a word means the same in the target's longer sentences.
    torch.nn.init.zeros_(encoder.embeddings.position_embeddings.weight)
    encoder.embeddings.word_embeddings.weight.data[5:] *= 50
    encoder.save_pretrained("tiny")
    # Both classes use "poor" and "great", so only the balance tells which those rows are.
    sad, happy = (
        [f'"it was, {word}",{label}' for word in [*part, "poor", "great"]]
        for label, part in (("sad", ["awful", "terrible"]), ("happy", ["wonderful", "lovely"]))
    )
    Path("films.csv").write_text("\n".join(["text,label", *sad * 20, *happy * 40]), encoding="utf-8-sig")
    Path("hotels.csv.gz").write_bytes(gzip.compress("\r\n".join(["text,label", *sad * 32, *happy * 8]).encode()))
    output = run("text_model.py", "films.csv", "hotels.csv.gz", "--model=tiny", "--steps=60", "--lr=1e-2")
    assert numbers(r"balance: happy ([\d.]+)", output) == pytest.approx([0.2, 0.2], abs=0.08)
    before, after = numbers(r"accuracy ([\d.]+)%", output)
    assert after > before + 20
    Path("films.csv").write_text("text,label\nawful, poor,sad")
    with pytest.raises(SystemExit, match="row 1 does not fit"):
        run("text_model.py", "films.csv", "hotels.csv.gz")


@pytest.mark.parametrize(
    "flags", [[], ["--trainer.callbacks.losses+=lightning_ctc.CDAN"], ["--trainer.callbacks", "null"]]
)
def test_digits(run, flags):
    rows, labels = separable(80, 16, 10)
    for name in ("mnist_t10k", "usps_train", "usps_test"):
        np.savez(name, x=(50 * np.maximum(rows[:, None], rows[:, :, None])).astype(np.uint8), y=labels)
    output = run(
        "digits.py",
        f"--config={ROOT}/recipes/digits.yaml",
        "--data.arrays=.",
        "--data.batch_size=16",
        "--trainer.max_steps=100",
        *flags,
    )
    assert numbers(r"target_accuracy\D+([\d.]+)", output)[0] > 0.8


def test_the_segmentation_recipe(run):
    from PIL import Image

    for name, scale in (("one", 1.0), ("other", 0.3)):
        mask = np.kron(np.random.default_rng(0).uniform(size=(12, 12)) < 0.2, np.ones((16, 16)))
        for folder, values in (("x", scale * (60 + 120 * mask)), ("y", 255 * mask)):
            Path(name, folder).mkdir(parents=True)
            Image.fromarray(values.astype(np.uint8)).save(f"{name}/{folder}/1.png")
    output = run("segmentation.py", "one/x", "one/y", "other/x", "other/y", "--steps=30", "--report=report.html")
    before, after = numbers(r"Dice ([\d.]+)", output)
    assert after > max(90, before + 20) and "Target pictures" in Path("report.html").read_text(encoding="utf-8")


def test_the_tagging_recipe(run):
    """Only the balance tells whether "run" is a noun or a verb."""

    def block(genre, index, words):
        lines = [f"{place}\t{word}\t_\t{tag}" for place, (word, tag) in enumerate(words, 1)]
        return "\n".join([f"# sent_id = {genre}-{index}", "1-2\tcannot\t_\t_", *lines, ""])

    def sentences(genre, nouns, verbs):
        words = [("dogs", "NOUN"), ("run", "NOUN")] * nouns + [("sing", "VERB"), ("run", "VERB")] * verbs
        return [block(genre, index, [word]) for index, word in enumerate(words)]

    Path("ewt.conllu").write_text("\n".join(sentences("email", 90, 60) + sentences("weblog", 15, 135)), "utf-8")
    before, after = numbers(r"accuracy ([\d.]+)", run("tagging.py", "ewt.conllu", "email", "weblog", "--steps=40"))
    assert after > before + 20


def test_the_multilabel_recipe(run):
    labels = np.random.default_rng(0).uniform(size=(80, 19)) < 0.3
    rows = np.concatenate([labels + np.arange(80)[:, None] % 2, np.arange(80)[:, None] % 2, labels], 1)
    names = [*(f"x{index}" for index in range(19)), "location", *(f"'bird {index}'" for index in range(19))]
    np.savetxt(
        "birds.arff", rows, "%d", ",", header="".join(f"@attribute {x} numeric\n" for x in names) + "@data", comments=""
    )
    before, after = numbers(r"precision ([\d.]+)", run("multilabel.py", "birds.arff", "--steps=40"))
    assert after > before + 5


def test_the_papers_figures(run):
    output = run("paper_figures.py", "--repeats=1")
    dip, cic = (numbers(rf"{name} ([\d.e-]+) \(", output) for name in ("DIP", "CIC"))
    assert dip[0] > dip[1] and cic[0] < cic[1]
    assert {path.name for path in Path("runs/paper").iterdir()} == {"figure2.png", "figure3.png"}
