"""recipes/benchmarks/build_data.py, on tiny files in each original's format."""

import bz2
import gzip
import importlib
import io
import struct
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from scipy.io import savemat, wavfile

from tests.helpers import ROOT

DOWNLOADS, DATA = Path("downloads"), Path("data")
HOSPITALS = {
    "processed.cleveland.data": "63,1,1,140,233,1,2,150,0,2.3,3,0,6,0\n67,1,4,160,286,0,2,108,1,1.5,2,?,3,2\n",
    "processed.hungarian.data": "28,1,2,130,132,0,2,185,0,0,?,?,?,0\n",
    "processed.va.data": "74,1,3,?,0,0,0,?,1,0.5,?,?,?,3\n",
}


@pytest.fixture(autouse=True)
def command(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "recipes" / "benchmarks")
    module = importlib.import_module("build_data")
    monkeypatch.setattr("originals.texts.DIMENSIONS", 2)
    DOWNLOADS.mkdir()
    return module


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def zipped(contents):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return file.getvalue()


def download(folder, *contents):
    paths = [DOWNLOADS / name for name in sys.modules["build_data"].FOLDERS[folder].source.files]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(zipped(content) if isinstance(content, dict) else content)
    return paths


def run(*folders):
    return sys.modules["build_data"].main([str(DOWNLOADS), str(DATA), *(["--only", *folders] if folders else [])])


def build(folder, *contents):
    """Each domain's x and y, in order of label so that the shuffle does not matter."""
    download(folder, *contents)
    assert run(folder) == 0
    domains = {}
    for path in (DATA / folder).glob("*.npz"):
        with np.load(path) as arrays:
            order = arrays["y"].argsort(kind="stable")
            domains[path.stem] = arrays["x"][order], arrays["y"][order].tolist()
    return domains


def rows(folder, domain):
    return sorted(pd.read_csv(DATA / folder / f"{domain}.csv.gz").to_numpy().tolist())


def lines(table, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in table)


def test_it_builds_what_it_can_lists_the_rest_and_skips_what_is_built(capsys, monkeypatch, command):
    monkeypatch.setattr(command, "find_spec", lambda name: None)
    (path,) = download("heart", HOSPITALS)
    assert run() == 0
    said = capsys.readouterr().out
    assert [folder.name for folder in DATA.iterdir()] == ["heart"]
    assert "heart: built" in said and said.count("not built yet") == 24
    assert "bikes: not built yet. Credit: Fanaee-T and Gama 2013. Licence: CC BY 4.0." in said
    assert f'"{DOWNLOADS / "adult.zip"}" "https://archive.ics.uci.edu/static/public/2/adult.zip"' in said
    assert "pip install elpv-dataset" in said
    path.unlink()
    assert run("heart") == 0 and capsys.readouterr().out == "heart: already built\n"
    assert run("bikes") == 1


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"<html>Not found</html>", "not a whole zip or tar"),
        (zipped(HOSPITALS)[:-30], "not a whole zip or tar"),
        (zipped(HOSPITALS).replace(b"28,1,2", b"29,1,2"), "Bad CRC"),
        ({"day.csv": ""}, "holds no file that matches processed"),
        (HOSPITALS | {"processed.va.data": "inf,1,3,?,0,0,0,?,1,0.5,?,?,?,3\n"}, "missing or infinite"),
    ],
    ids=["web page", "cut short", "changed", "another archive", "bad last domain"],
)
def test_a_bad_download_is_named_leaves_nothing_and_stops_no_other_folder(capsys, content, reason):
    download("heart", content)
    download("weather", b"1,2,3,4,5,6,7,8\n" * 5, b"0\n" * 5)
    assert run("heart", "weather") == 1
    said = capsys.readouterr().err
    assert "heart+disease.zip" in said and reason in said
    assert [folder.name for folder in DATA.iterdir()] == ["weather"]


def test_digits_and_the_bad_one_of_several_files(capsys):
    images = gzip.compress(struct.pack(">4i", 2051, 2, 28, 28) + bytes([9] * 784 + [200] * 784))
    labels = gzip.compress(struct.pack(">2i", 2049, 2) + bytes([7, 2]))
    usps = bz2.compress(b"10 1:-1 2:0.307 256:1\n")
    download("digits", images, labels, usps, usps[:-8])
    assert run("digits") == 1
    said = capsys.readouterr().err
    assert "usps.t.bz2" in said and "usps.bz2" not in said and "t10k" not in said
    domains = build("digits", images, labels, usps, usps)
    x, y = domains["mnist_t10k"]
    assert (x.shape, x.dtype, x[:, 0, 0].tolist(), y) == ((2, 28, 28), np.uint8, [200, 9], [2, 7])
    x, y = domains["usps_train"]
    assert (x[0, 0, :2].tolist(), x[0, 15, 15], y) == ([0, 167], 255, [9])


def photo(colour, size=(400, 320), mode="RGB"):
    return written(lambda file: Image.new(mode, size, colour).save(file, "JPEG"))


def test_photos_are_reduced_and_never_written_outside_their_folder():
    files = {f"main/{domain}/mug/frame_0001.jpg": photo("red") for domain in ("amazon", "dslr", "webcam")}
    files |= {"main/caltech/bike/1.jpg": photo(90, (100, 120), "L"), "main/amazon/../stray.jpg": photo("red")}
    build("office_caltech", files)
    assert len(list(Path().rglob("*.jpg"))) == 4
    for name, size in ("amazon/mug/frame_0001.jpg", (200, 160)), ("caltech/bike/1.jpg", (100, 120)):
        with Image.open(DATA / "office_caltech" / name) as saved:
            assert saved.size == size


@pytest.mark.parametrize(
    ("folder", "model", "side"),
    [("office_caltech_resnet18", "resnet18.a1_in1k", 160), ("office31_resnet50", "resnet50.a1_in1k", 224)],
)
def test_features_of_photos_from_a_tar(monkeypatch, command, folder, model, side):
    def colour_and_side(pixels):
        return torch.cat([pixels.mean((2, 3)), torch.tensor([pixels.shape[2:]])], 1)

    monkeypatch.setattr(command, "find_spec", lambda name: True)
    monkeypatch.setattr("originals.pictures.backbone", {model: colour_and_side}.get)
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as tar:
        for domain in "amazon", "caltech", "dslr", "webcam":
            for label, content in ("mug", photo(0, mode="L")), ("bike", photo("white")):
                entry = tarfile.TarInfo(f"{domain}/images/{label}/frame_0001.jpg")
                entry.size = len(content)
                tar.addfile(entry, io.BytesIO(content))
    x, y = build(folder, file.getvalue())["dslr"]
    assert y == [0, 1]
    assert_allclose(x, [[2.249, 2.429, 2.64, side, side], [-2.118, -2.036, -1.804, side, side]], atol=0.01)


def test_matlab_files():
    content = written(lambda file: savemat(file, {"fts": np.array([[3.0, 0], [0, 72]]), "labels": [[1], [10]]}))
    files = {f"data/{domain}_SURF_L10.mat": content for domain in ("amazon", "Caltech10", "dslr", "webcam")}
    x, y = build("surf", files)["caltech"]
    assert (x.tolist(), x.dtype, y) == ([[3, 0], [0, 72]], np.uint8, [0, 9])
    build("office_caltech_surf", files)
    assert (DATA / "office_caltech_surf" / "dslr_SURF_L10.mat").read_bytes() == content
    tasks = ["hallway1", "hallway2", "hallway3", "t1t2", "t1t3", "t2t3"]
    build("wifi", {f"data/DatasetWifi/{task}{end}.mat": task + end for task in tasks for end in ("", "_dag")})
    assert [path.read_text() for path in sorted((DATA / "wifi").iterdir())] == tasks


def test_solar_needs_only_its_package(monkeypatch, command):
    root = Path("package/data")
    (root / "images").mkdir(parents=True)
    cells = [(f"images/{i}.png", [0, 1 / 3, 2 / 3, 1][i], ["mono", "poly"][i % 2]) for i in range(4)]
    (root / "labels.csv").write_text(lines(cells, "  "))
    for i, (name, _, _) in enumerate(cells):
        Image.new("L", (300, 300), 10 * i).save(root / name)
    monkeypatch.setattr(command, "find_spec", {"elpv_dataset": True}.get)
    monkeypatch.setattr("originals.pictures.files", {"elpv_dataset": root.parent}.get)
    x, y = build("solar")["poly"]
    assert (x.shape, x[:, 0, 0, 0].tolist(), y) == ((2, 1, 64, 64), [10, 30], [0, 1])


def test_reviews():
    bad, good = "<review>\tBad\n\tIt  broke\n</review>", f"<review>\tGood\n\t{'works ' * 200}\n</review>"
    files = {
        f"data/{product}/{label}.parsed": f"<reviews>{content}</reviews>"
        for product in ("books", "dvd", "electronics", "kitchen")
        for label, content in (("negative", bad * 2), ("positive", good))
    }
    x, y = build("reviews_lsa", files)["dvd"]
    assert y == [0, 1]
    assert x.std() == pytest.approx(1, abs=0.01) and x[0] @ x[1] == pytest.approx(0, abs=0.01)
    build("reviews_text", files)
    assert rows("reviews_text", "books") == [
        ["Bad It broke", "negative"],
        [("Good" + " works" * 200)[:600], "positive"],
    ]


def test_spam_loses_markup_links_and_repeats():
    comments = [
        ("Visit my page<br />shop.com/me\ufeff", 1),
        ("...visit MY page!", 1),
        ("http://example.com", 1),
        ("I &lt;3 this song", 0),
    ]
    table = "COMMENT_ID,AUTHOR,DATE,CONTENT,CLASS\n" + lines(("z1", "Ann", "", *comment) for comment in comments)
    videos = ["01-Psy", "02-KatyPerry", "03-LMFAO", "04-Eminem"]
    x, y = build("spam", {f"Youtube{video}.csv": table for video in videos})["katyperry"]
    assert rows("spam", "katyperry") == [["I <3 this song", 0], ["Visit my page", 1]]
    assert y == [0, 1]
    assert_allclose(x @ x.T, np.eye(2), atol=0.01)


def test_appeals_keep_five_kinds_and_lose_names_and_numbers():
    table = (
        "Tweet ID, Tweet Text, Information Source, Information Type, Informativeness\n"
        '"1","RT @city: Stay in, call 403-555-0100 #flood",Media,Caution and advice,Related and informative\n'
        '"2","Give @ http://t.co/a1 today",NGOs,Donations and volunteering,Related and informative\n'
        '"3","Photos",Media,Other Useful Information,Related and informative\n'
    )
    build("appeals", {f"{name}-tweets_labeled.csv": table for name in sys.modules["originals.texts"].DISASTERS})
    assert rows("appeals", "typhoon_pablo") == [["Give @ today", 2], ["Stay in, call #flood", 3]]


def test_languages_share_no_sentence_and_both_forms_are_in_one_order():
    names, labels = ["indonesian", "javanese", "minangkabau"], ["negative", "neutral", "positive"]
    files = {
        f"datasets/sentiment/{name}/{part}.csv": "id,text,label\n"
        + lines((i, f"{labels[i % 3]} {i}", labels[i % 3]) for i in range(first, first + 6))
        for name in names
        for part, first in (("train", 12), ("valid", 0), ("test", 6))
    }
    build("languages", files)
    found = sorted(row for name in names for row in rows("languages", name))
    assert found == sorted([f"{labels[i % 3]} {i}", i % 3] for i in range(18))
    with np.load(DATA / "languages" / "javanese.npz") as arrays:
        assert arrays["y"].tolist() == pd.read_csv(DATA / "languages" / "javanese.csv.gz").label.tolist()


def test_heart_fills_gaps_with_clevelands_medians():
    domains = build("heart", HOSPITALS)
    assert (domains["va"][0].tolist(), domains["va"][1]) == ([[74, 1, 3, 150, 0, 0, 129, 1, 0.5]], [1])
    assert domains["cleveland"][1] == [0, 1]


def test_gas():
    x, y = build("gas", {f"Dataset/batch{n}.dat": f"6 1:{n}.5 128:-2\n" for n in range(1, 11)})["batch01"]
    assert (x.shape, x[0, 0], x[0, 127], y) == ((1, 128), 1.5, -2, [5])


def test_defects():
    table = "name,version,name,wmc,dit,avg_cc,bug\nant,1.7,a.B,3,1,0.5,0\nant,1.7,a.C,9,2,1,4\n"
    releases = ["ant-1.7", "jedit-4.1", "lucene-2.4", "poi-3.0", "xalan-2.6", "xerces-1.4"]
    x, y = build("defects", {f"terapromise/ck/{release}.csv": table for release in releases})["poi"]
    assert y == [0, 1]
    assert_allclose(np.expm1(x), [[3, 1, 0.5], [9, 2, 1]], rtol=1e-5)


def test_income_joins_both_splits():
    employers = ["Private", "Self-emp-inc", "Self-emp-not-inc", "Federal-gov", "Local-gov"]
    row = "39, {}, 7, Bachelors, 13, Divorced, Sales, Wife, White, Female, 99, 0, 40, Cuba, <=50K\n"
    test = "|1x3 Cross validator\n25, Private, 2, 11th, 7, Widowed, ?, Wife, Black, Male, 0, 0, 50, ?, >50K.\n\n"
    x, y = build("income", {"adult.data": "".join(map(row.format, employers)), "adult.test": test})["private"]
    assert y == [0, 1]
    assert_allclose(x, [[39, 13, 40, np.log(100), 0, 1, 0, 0, 1, 1, 1, 0], [25, 7, 50, 0, 0, 0, 1, 1, 0, 1, 0, 1]])


def test_weather_is_cut_into_fifths_and_capped(monkeypatch, capsys):
    monkeypatch.setattr("originals.tables.MOST", 3)
    readings = lines([day] * 8 for day in range(20)).encode()
    download("weather", readings, b"0\n1\n")
    assert run("weather") == 1 and "20 days and labels for 2" in capsys.readouterr().err
    x, y = build("weather", readings, b"0\n1\n" * 10)["decade5"]
    assert x.shape == (3, 8) and set(x[:, 0]) < {16, 17, 18, 19} and (x[:, 0] % 2).tolist() == y


def test_posture():
    files = {
        f"S{room}_Dataset/d{room}p0{trial}{sex}": f"0.5,{room},{trial},0.25,3,-49,4.5,922.75,{trial}\n"
        for room in (1, 2)
        for trial, sex in enumerate("MFMF", 1)
    }
    x, y = build("posture", files | {"S1_Dataset/README.txt": "Columns"})["room2_women"]
    assert (x.tolist(), y) == ([[2, 2, 0.25, -49, 4.5, 922.75], [2, 4, 0.25, -49, 4.5, 922.75]], [1, 3])


def test_air_from_a_zip_inside_a_zip():
    table = (
        '"No","year","month","day","hour","PM2.5","PM10","SO2","NO2","CO","O3","TEMP","PRES","DEWP","RAIN","wd","WSPM"\n'
        '1,2014,7,11,6,13,12,19,17,400,61,29.1,992,10.7,0,"N",3.5\n'
        '2,2014,7,11,7,8,28,NA,13,400,64,31,992.3,9.8,0,"N",2.4\n'
        '3,2014,12,1,0,5,11,2,3,200,74,-3,1020,-9,0,"N",2.4\n'
    )
    inner = {f"PRSA/PRSA_Data_{name}_20130301-20170228.csv": table for name in ("Dingling", "Guanyuan", "Gucheng")}
    x, y = build("air", {"PRSA2017.zip": zipped(inner)})["gucheng_summer"]
    assert_allclose(x, [[*np.log([20, 18, 401, 62, 1]), 29.1, 992, 10.7, 3.5, 1, 0]], rtol=1e-5, atol=1e-6)
    assert_allclose(y, [np.log(14)], rtol=1e-5)


def test_bikes():
    table = "season,yr,hr,holiday,workingday,weathersit,temp,atemp,hum,windspeed,cnt\n"
    table += lines(
        (season, yr, 6, 0, 1, 2, 0.2, 0.3, 0.8, 0.1, 10 * season + yr) for season in (1, 3, 4) for yr in (0, 1)
    )
    x, y = build("bikes", {"hour.csv": table})["autumn_2012"]
    assert_allclose(x, [[1, 0, 0, -1, -1, 0, 1, 0, 2, 0.2, 0.3, 0.8, 0.1]], atol=1e-6)
    assert_allclose(y, [np.log(42)], rtol=1e-5)


def test_activity_windows_overlap_by_half_and_stay_inside_a_span():
    subjects = [2, 6, 7, 9, 11, 12, 13, 16, 18, 23]
    spans = [(n, n, *span) for n in subjects for span in ((5, 11, 202), (7, 203, 340), (6, 341, 470))]
    files = {"RawData/labels.txt": lines(spans, " ")}
    for sensor, sign in ("acc", 1), ("gyro", -1):
        recording = lines(([sign * sample, 0, 0] for sample in range(1, 471)), " ")
        files |= {f"RawData/{sensor}_exp{n:02}_user{n:02}.txt": recording for n in subjects}
    x, y = build("activity", files)["subject06"]
    assert (x.shape, sorted(x[:, 0, 0]), y) == ((3, 6, 128), [11, 75, 341], [4, 4, 5])
    assert (x[:, 3] == -x[:, 0]).all()


def test_speech_puts_a_tone_in_its_mel_band():
    def tone(hertz, length):
        samples = 8000 * np.sin(2 * np.pi * hertz * np.arange(length) / 8000)
        return written(lambda file: wavfile.write(file, 8000, samples.astype(np.int16)))

    files = {
        f"recordings/{digit}_{speaker}_10.wav": content
        for speaker in ("george", "jackson", "lucas", "nicolas", "theo", "yweweler")
        for digit, content in ((3, tone(500, 1500)), (8, tone(2000, 4000)))
    }
    x, y = build("speech", files)["theo"]
    assert (x.shape, x[:, :, 16].argmax(1).tolist(), y) == ((2, 32, 32), [8, 22], [3, 8])


def test_ecg_reads_mits_binary_formats():
    # Four samples of 1 mV and -0.5 mV at the first whole beat, and of 2 mV and 0 at the second.
    signal = bytearray(3 * 2400)
    signal[3 * 200 : 3 * 204] = bytes([0xC8, 0xF0, 0x9C]) * 4
    signal[3 * 2200 : 3 * 2204] = bytes([0x90, 0x01, 0x00]) * 4
    too_early, note, normal = [1 << 10 | 50], [63 << 10 | 3, 0x4E28, 0], [1 << 10 | 150]
    fusion, long_gap, ventricular = [6 << 10 | 300], [59 << 10, 0, 1700], [5 << 10]
    events = np.array([*too_early, *note, *normal, *fusion, *long_gap, *ventricular, 0], "<u2").tobytes()
    files = {
        f"mitdb/{record}.{kind}": content
        for record in (106, 200, 203, 208, 214, 233)
        for kind, content in (("dat", bytes(signal)), ("atr", events))
    }
    x, y = build("ecg", files)["record208"]
    assert (x.shape, x[:, :, 24].tolist(), np.count_nonzero(x), y) == ((2, 2, 64), [[1, -0.5], [2, 0]], 3, [0, 1])


def test_eeg_finds_each_states_band():
    time, files = np.arange(200) / 256, {}
    for state, hertz in ("relaxed", 10), ("neutral", 16), ("concentrating", 36):
        waves = np.sin(2 * np.pi * hertz * time)[:, None] * [1, 2, 3, 40, 500] + 30
        table = "timestamps,TP9,AF7,AF8,TP10,Right AUX\n" + lines(np.column_stack([time, waves]))
        files |= {f"dataset/original_data/subject{subject}-{state}-1.csv": table for subject in "abcd"}
    x, y = build("eeg", files)["subject_c"]
    bands = x.reshape(3, 6, 4)
    assert (bands[:, :, 0].argmax(1).tolist(), y) == ([2, 3, 5], [0, 1, 2])
    assert_allclose(bands[0, 2] - bands[0, 2, 0], np.log([1, 4, 9, 1600]), atol=1e-4)
