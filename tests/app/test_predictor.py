from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_ctc.app import Predictor
from tests.app.support import COLORS, PICTURE, predicted, save

pytestmark = pytest.mark.usefixtures("run")


def test_paths_and_pil_images_get_what_predict_writes():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PICTURE).save("target/turned.jpg", exif=exif)
    save("target/clear.png", pixels=np.dstack([PICTURE, PICTURE[::-1]]))
    save("target/deep.png", pixels=PICTURE.astype(np.uint16) * 16)
    paths, expected = predicted("run", "target", "--pixel_range", "0", "4095")
    state = torch.get_rng_state()
    predictor = Predictor.from_run("run", pixel_range=(0, 4095), batch_size=4)
    assert predictor.classes == sorted(COLORS) and torch.equal(state, torch.get_rng_state())
    for pictures in (paths, map(Path, paths), map(Image.open, paths), [paths[0], *map(Image.open, paths[1:])]):
        np.testing.assert_allclose(predictor(pictures).numpy(), expected, atol=2e-6)
    np.testing.assert_allclose(predictor(paths[0]), expected[:1], atol=2e-6)
    assert predictor([]).shape == (0, 3)


@pytest.mark.parametrize(
    ("picture", "message"),
    [
        ("target", "not a file"),
        ("run/config.yaml", "cannot be read as an image"),
        (PICTURE, "fromarray"),
        (Image.new("F", (9, 9)), "pixel_range"),
        (Image.new("L", (1, 200)), "Crop it"),
    ],
)
def test_what_is_no_picture_for_this_run(picture, message):
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        Predictor.from_run("run")(picture)
