import re

import pytest
from PIL import Image

from lightning_ctc.app.cli import main


@pytest.mark.usefixtures("quick_digits")
def test_the_demo_learns_and_plots(capsys):
    main(["demo", "--seeds", "1", "--steps", "150"])
    scores = dict(re.findall(r"\n(\S.*?) +([\d.]+)%", capsys.readouterr().out))
    assert list(scores) == ["No adaptation", "Plain MMD", "CTC with CDAN", "lightning-ctc defaults"]
    assert min(float(scores[name]) for name in list(scores)[2:]) > float(scores["No adaptation"]) + 3
    assert Image.open("priors.png").width > 500
