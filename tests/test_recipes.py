"""Each script runs for a few steps, on data made here. The image configs are in app/test_recipes.py."""

import gzip
import importlib
import multiprocessing
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch

from tests.helpers import ROOT, blobs, without_verdicts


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
    sad, happy = (
        [f'"it was, {word}",{label}' for word in part] for label, part in (("sad", words[5:9]), ("happy", words[9:]))
    )
    Path("films.csv").write_text("\n".join(["text,label", *sad * 12, *happy * 12]), encoding="utf-8-sig")
    Path("hotels.csv.gz").write_bytes(gzip.compress("\r\n".join(["text,label", *sad * 16, *happy * 4]).encode()))
    output = run("text_model.py", "films.csv", "hotels.csv.gz", "--model=tiny", "--steps=60", "--lr=1e-2")
    assert numbers(r"balance: happy ([\d.]+)", output) == pytest.approx([0.2, 0.2], abs=0.08)
    assert numbers(r"accuracy ([\d.]+)%", output) == [100, 100]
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


def write_photo_features():
    Path("office_caltech_resnet18").mkdir()
    for seed, name in enumerate(("amazon", "webcam")):
        np.savez(f"office_caltech_resnet18/{name}", **dict(zip("xy", separable(201, 8, 3, seed), strict=True)))


def test_the_shift_benchmark(run):
    write_photo_features()
    output = run(
        "shift_benchmark.py", ".", "none", "defaults", "--tasks", "A>W", "--seeds", 0, "--imbalances", 10, "--rank"
    )
    plain_error, error = numbers(r"prior L1 ([\d.]+)", output)
    assert error < 0.1 < plain_error and "density" in output


def test_the_shift_benchmark_compares_the_estimators_on_a_target_that_lacks_a_class(run):
    write_photo_features()
    options = ["--tasks", "A>W", "--seeds", 0, "--imbalances", 1, "--absent", 1, "--estimators"]
    errors = numbers(r"(?:BBSE|RLLS|MLLS|KernelQP) ([\d.]+)", run("shift_benchmark.py", ".", "joint_batches", *options))
    assert len(errors) == 4 and max(errors) < 0.2


def test_the_wide_benchmark_scores_a_gain_and_keeps_its_runs_for_compare(run, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "recipes")
    families = importlib.import_module("wide_data").FAMILIES
    monkeypatch.setitem(families, "heart", families["heart"]._replace(pairs="one>other", steps=40))
    Path("heart").mkdir()
    for seed, name in enumerate(("one", "other")):
        np.savez(
            f"heart/{name}",
            **dict(zip("xy", map(torch.Tensor.numpy, blobs([400] * 2, spread=2, seed=seed)), strict=True)),
        )
    arguments = ".", "defaults", "no_mcc", "--families", "heart", "--record", "runs.jsonl", "--logits", "logits"
    output = run("wide_benchmark.py", *arguments)
    assert min(numbers(r"gain (\S+),", output)) > 5 and numbers(r"(\d+) of 4 cells harmed", output) == [0, 0]
    assert run("wide_benchmark.py", *arguments) == output and len(Path("runs.jsonl").read_text().splitlines()) == 12
    output = run("compare_benchmark.py", ".", "--logits=logits", "--families=heart", "--methods=defaults")
    assert min(numbers(r"covered +([\d.]+)%", output)) >= 75
    assert numbers(r"width ([\d.]+)", output)[0] < numbers(r"random rows ([\d.]+)", output)[0]
    output = run("uses_benchmark.py", ".", "trained", "labelled", "--logits=logits", "--families=heart")
    trained, labelled = (list(map(float, line.split()[1:])) for line in output.splitlines() if line.startswith("mean"))
    assert trained[2] > trained[0] + 3 and labelled[2] > labelled[0] + 3


def test_the_finetuning_benchmark_scores_the_best_checkpoint(monkeypatch):
    """A picture's grey tells its class only roughly, so the target's balance matters."""

    class Backbone(torch.nn.Sequential):
        pretrained_cfg, head_hidden_size = {"mean": [0.5] * 3, "std": [0.02] * 3}, 12

    def backbone(*_, **__):
        return Backbone(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten(), torch.nn.Linear(12, 12))

    monkeypatch.syspath_prepend(ROOT / "recipes")
    monkeypatch.setattr("timm.create_model", backbone)
    benchmark = importlib.import_module("finetune_benchmark")
    monkeypatch.setattr(benchmark, "PIXELS", 4)
    Path("grey").mkdir()
    x, y = blobs([600] * 2, spread=3)
    np.savez("grey/one", x=(128 + 4 * x[:, :1, None, None]).expand(-1, 1, 4, 4).byte().numpy(), y=y.numpy())
    with without_verdicts():
        plain, adapted = (
            benchmark.run(Path(), x, "mobilenet", "grey:one>:balance only", 0) for x in ("none", "defaults")
        )
    assert adapted["accuracy"] > plain["accuracy"] + 8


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


def test_the_tagging_and_multilabel_recipes(run):
    words = "1\tDogs\t_\tNOUN\n2-3\tcannot\t_\t_\n2\tcan\t_\tAUX\n3\tnot\t_\tPART\n"
    blocks = [f"# sent_id = {genre}-{index}\n{words}" for genre in ("email", "weblog") for index in range(4)]
    Path("ewt.conllu").write_text("\n".join(blocks), encoding="utf-8")
    assert numbers(r"accuracy ([\d.]+)", run("tagging.py", "ewt.conllu", "email", "weblog", "--steps=9")) == [100, 100]

    labels = np.random.default_rng(0).uniform(size=(80, 19)) < 0.3
    rows = np.concatenate([labels + np.arange(80)[:, None] % 2, np.arange(80)[:, None] % 2, labels], 1)
    names = [*(f"x{index}" for index in range(19)), "location", *(f"'bird {index}'" for index in range(19))]
    np.savetxt(
        "birds.arff", rows, "%d", ",", header="".join(f"@attribute {x} numeric\n" for x in names) + "@data", comments=""
    )
    before, after = numbers(r"precision ([\d.]+)", run("multilabel.py", "birds.arff", "--steps=40"))
    assert after > before + 5


def test_the_papers_experiments(run):
    Path("office_caltech_surf").mkdir(), Path("wifi").mkdir()
    for seed, name in enumerate(("amazon", "Caltech10", "dslr", "webcam")):
        rows, labels = separable(30, 6, 3, seed)
        scipy.io.savemat(f"office_caltech_surf/{name}_SURF_L10.mat", {"fts": rows, "labels": labels + 1})
    rows, labels = separable(50, 24, 3)
    for name in ("t1t2", "t1t3", "t2t3", "hallway1", "hallway2", "hallway3"):
        scipy.io.savemat(f"wifi/{name}.mat", {"X1": rows, "Y1": 10 * labels, "X2": rows / 2, "Y2": 10 * labels})
    output = run("paper.py", "figure2", "figure3", "table2", "table3", "timing", "--data=.", "--repeats=1", "--rows=20")
    means = numbers(r"\nours.* ([\d.]+) +[\d.]+ s a fit", output)
    assert len(means) == 2 and min(means) > 90
    assert {path.name for path in Path("runs/paper").iterdir()} == {"figure2.png", "figure3.png"}


def test_the_speed_benchmark(run, monkeypatch):
    # A fork server would import torch again.
    forking = multiprocessing.get_context("fork")
    monkeypatch.setattr("multiprocessing.get_context", lambda method=None: forking)
    sizes = ["--rows=2", "--classes=12", "--seconds=0", "--backbone=test_resnet", "--image_size=32", "--steps=3"]
    output = run("speed.py", "mmd", "step", "scaling", *sizes)
    assert min(numbers(r"ours ([\d.]+) ms", output)) > 0 and "floor" in output
    assert len(numbers(r"ratio ([\d.]+)", output)) == 3 and len(numbers(r"([\d.]+) MB", output)) == 21


def test_the_peak_of_memory_is_read_before_the_other_parts_run(run, monkeypatch):
    monkeypatch.setattr("lightning_ctc.functional.mmd2", lambda source, target: source[0].dot(target[0]))
    output = run("speed.py", "scaling", "memory", "--rows=1", "--classes")
    assert output.index("GB at the process's peak") < output.index("CIC")
