from pathlib import Path

import pytest
import timm
import torch

from lightning_ctc.app.cli import main
from tests.app.support import ACT, checkpoint, fit, paint, read_csv

pytestmark = pytest.mark.usefixtures("folders", "quick_report")


def test_a_vit_from_a_weights_file_at_another_size_with_a_slower_backbone():
    published = timm.create_model("test_vit")
    torch.save(published.state_dict(), "vit.pth")
    fit("--backbone=test_vit", "--weights=vit.pth", "--trainer.max_steps=1", "--backbone_lr_factor=0.001")
    saved = checkpoint()
    torch.testing.assert_close(
        saved["state_dict"]["backbone.blocks.0.attn.qkv.weight"], published.blocks[0].attn.qkv.weight, atol=2e-6, rtol=0
    )
    assert saved["hyper_parameters"]["preprocessing"]["mean"] == published.pretrained_cfg["mean"]
    Path("vit.pth").unlink()
    main(["predict", "run", "target", "--output", "out.csv"])
    assert len(read_csv("out.csv")) == 12


def test_our_own_checkpoint_is_loaded_with_its_head_matched_by_name(act):
    fit("--output=first")
    first = checkpoint("first")
    first["hyper_parameters"]["classes"].reverse()
    torch.save(first, "first.ckpt")
    started = {}
    act("start", lambda _, model: started.update({key: x.clone() for key, x in model.state_dict().items()}))
    fit("--weights=first.ckpt", "--seed=1", "--pretrained=true", ACT)
    expected = {key: x.flip(0) if key.startswith("head.") else x for key, x in first["state_dict"].items()}
    torch.testing.assert_close(started, expected, atol=0, rtol=0)

    paint(Path("fewer"), [8, 8, 0], 0)
    fit("--weights=first.ckpt", "--seed=1", "--source=fewer", "--output=other", ACT)
    assert torch.equal(started["backbone.conv1.0.weight"], expected["backbone.conv1.0.weight"])
    with pytest.raises(SystemExit, match="Add --backbone test_resnet"):
        fit("--weights=first.ckpt", "--backbone=test_vit", "--output=third")


def test_our_own_vit_is_resized():
    fit("--output=first", "--backbone=test_vit", "--trainer.max_steps=1")
    fit(
        "--weights=first/checkpoints/last.ckpt",
        "--backbone=test_vit",
        "--image_size=48",
        "--backbone_lr_factor=0",
        "--seed=1",
    )
    first, second = (checkpoint(run)["state_dict"]["backbone.blocks.0.attn.qkv.weight"] for run in ("first", "run"))
    assert torch.equal(first, second)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: torch.save(timm.create_model("test_vit").state_dict(), path), "has nothing for"),
        (lambda path: torch.save({"state_dict": {"net.conv1.0.weight": torch.ones(1)}}, path), "has nothing for"),
        (lambda path: path.write_text("<html>"), "could not be built with .*weights.pth"),
        (Path.touch, "could not be built with .*weights.pth"),
    ],
)
def test_weights_that_match_nothing_are_an_error(write, message):
    write(Path("weights.pth"))
    with pytest.raises(SystemExit, match=message):
        fit("--weights=weights.pth")
    assert not Path("run").exists()


def test_a_transformer_refuses_another_networks_weights():
    torch.save(timm.create_model("test_resnet").state_dict(), "weights.pth")
    with pytest.raises(SystemExit, match="has nothing for"):
        fit("--weights=weights.pth", "--backbone=test_vit")


def test_a_layer_that_the_weights_lack_is_named():
    torch.manual_seed(1)
    state = timm.create_model("test_resnet").state_dict()
    del state["conv1.0.weight"]
    torch.save(state, "weights.pth")
    with pytest.warns(UserWarning, match=r"nothing for 1 of .*conv1.0.weight"):
        fit("--weights=weights.pth")
