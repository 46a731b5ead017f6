import subprocess
import sys

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_ctc import CDAN, CIC, CTC, MMD, Discriminator, DomainAdaptation
from tests.helpers import (
    ROOT,
    SIZES,
    Model,
    Spy,
    assert_same_weights,
    blobs,
    domains,
    fit,
    loader,
    target_loader,
    target_rows,
    without_verdicts,
)

RECIPES = {
    "default": dict,
    "trained": lambda: {"losses": [CTC(components=4), CDAN(mapping="random")], "prior": "mlls", "reweight": True},
    "scheduled": lambda: {"losses": [CDAN()], "prior": "mmd", "optimizer": with_schedule, "batch_norm": "target"},
}


def with_schedule(parameters):
    optimizer = torch.optim.Adam(parameters, 0.01)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return target_rows(30)[index] + 0.1 * torch.randn(6)


def train(options, ckpt_path=None, seed=0, every=None):
    model, adapt = Model(norm=True, seed=seed), DomainAdaptation(DataLoader(Augmented(), 9, shuffle=True), **options)
    saving = ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=every)
    fit(model, adapt, saving, ckpt_path=ckpt_path, max_epochs=4, enable_checkpointing=True)
    return model, adapt


@pytest.mark.parametrize("recipe", RECIPES)
def test_resuming_from_an_epochs_end_is_exact(recipe):
    model, adapt = train(RECIPES[recipe]())
    resumed_model, resumed = train(RECIPES[recipe](), "saved/step=8.ckpt", seed=1)
    assert_same_weights(model, resumed_model, atol=0)
    for key in ("objective", "priors", "history", "target_position"):
        torch.testing.assert_close(resumed.state_dict()[key], adapt.state_dict()[key], atol=0, rtol=0)


def test_from_mid_epoch_the_ramp_the_stream_and_the_counts_continue():
    whole, rest = Spy(), Spy()
    adapt = train({"losses": [whole]}, every=1)[1]
    resumed = train({"losses": [rest]}, "saved/step=6.ckpt", seed=1)[1]
    assert rest.progress == whole.progress[6:]
    assert resumed.state_dict()["target_position"] == adapt.state_dict()["target_position"]
    assert resumed.state_dict()["objective"]["running.class_rows"].sum() == 16 * 12


def test_a_checkpoint_without_the_callback_ramps_over_what_is_left():
    fit(Model(), max_epochs=1).save_checkpoint("plain.ckpt")
    spy = Spy()
    fit(Model(), DomainAdaptation(target_loader(), losses=[spy]), ckpt_path="plain.ckpt", max_epochs=2)
    assert spy.progress == [0, 0.25, 0.5, 0.75]


def test_a_checkpoint_keeps_its_recipe_when_the_default_changes(monkeypatch):
    model = train({})[0]
    monkeypatch.setattr("lightning_ctc.engine.rules.losses_for", lambda *_, **__: [MMD()])
    assert_same_weights(train({}, "saved/step=8.ckpt")[0], model, atol=0)


def test_a_checkpoint_keeps_the_width_of_its_default_discriminator():
    model = train({"losses": [CDAN(discriminator=Discriminator(24, hidden_units=256))]})[0]
    assert_same_weights(train({"losses": [CDAN()]}, "saved/step=8.ckpt")[0], model, atol=0)


def test_a_loss_alone_loads_a_wider_discriminator_and_its_optimizer_still_trains_it():
    stored, loss = CDAN(discriminator=Discriminator(24, hidden_units=256), **SIZES), CDAN(**SIZES)
    optimizer, batches = torch.optim.SGD(loss.parameters(), 0.01), domains(dtype=torch.float32)
    loss.load_state_dict(stored.state_dict())
    value = loss(*batches)
    assert value == stored(*batches)
    value.backward()
    optimizer.step()
    assert loss(*batches) < value


def test_other_losses_or_a_newer_format_are_refused():
    adapt = train({"losses": [CIC()]})[1]
    with pytest.raises(ValueError, match=r"trained with losses \[CIC\].*has losses \[CDAN\]"):
        train({"losses": [CDAN()]}, "saved/step=8.ckpt")
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        DomainAdaptation().load_state_dict(adapt.state_dict() | {"format": 99})


def test_a_second_trainer_starts_afresh_and_the_same_one_goes_on():
    adapt, model = DomainAdaptation(target_loader()), Model()
    fit(Model(), adapt, max_epochs=1)
    trainer = fit(model, adapt, max_epochs=1)
    assert adapt.state_dict()["history"]["batches"] == 4
    trainer.fit_loop.max_epochs = 2
    with without_verdicts():
        trainer.fit(model, trainer.train_dataloader)
    assert adapt.state_dict()["history"]["batches"] == 8


def test_the_users_class_loads_it_strictly_without_the_library():
    model = train(RECIPES["trained"]())[0]
    program = """
import sys, torch, lightning
from torch import nn
sys.modules["lightning_ctc"] = sys.modules["geoopt"] = None
class Mine(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.head, self.backbone = nn.Linear(8, 3), nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh())
torch.load("saved/step=16.ckpt", weights_only=True)
model = Mine.load_from_checkpoint("saved/step=16.ckpt", strict=True).eval()
torch.save(model.head(model.backbone(torch.ones(1, 6))), "logits.pt")
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    torch.testing.assert_close(torch.load("logits.pt"), model.eval()(torch.ones(1, 6)))


def pinned_recipe(name):
    """The fixtures are `saved/step=8.ckpt` of `train(pinned_recipe(name))`, and are never written again."""
    discriminator = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.ReLU(), torch.nn.Linear(4, 1))
    losses = [CTC(components=4), CDAN(mapping="random", random_features=8, discriminator=discriminator)]
    return {} if name == "default" else {"losses": losses, "prior": "mlls"}


@pytest.mark.parametrize("name", ["default", "trained"])
def test_format_1_opens_whole_and_resumes(name):
    path = ROOT / f"tests/fixtures/format_1_{name}.ckpt"
    stored = torch.load(path, weights_only=True)["callbacks"]["DomainAdaptation"]
    assert stored["format"] == 1
    opened = DomainAdaptation()
    opened.load_state_dict(stored)
    assert torch.equal(opened.target_prior, stored["priors"]["target"])
    opened.write_report("report.html")

    class Inspecting(DomainAdaptation):
        def on_train_batch_start(self, trainer, *args):
            super().on_train_batch_start(trainer, *args)
            if trainer.global_step == 8:
                torch.testing.assert_close(self.state_dict()["objective"], stored["objective"], atol=0, rtol=0)

    resumed = Inspecting(target_loader(), **pinned_recipe(name))
    fit(Model(norm=True), resumed, ckpt_path=path, max_epochs=3)
    assert resumed.state_dict()["history"]["batches"] == 12
    assert resumed.state_dict()["recipe"]["losses"] == stored["recipe"]["losses"] or name == "trained"
    assert resumed.diagnosis is None and resumed.state_dict()["batch_norm"] == stored["batch_norm"]


@pytest.mark.parametrize(
    ("version", "name", "shift", "bias", "prior"),
    [
        (2, "sharpen", 1.5, [-0.0295, 0.0305, 0.2995], [0.3532, 0.2892, 0.3576]),
        (2, "corrected", 0.0, [0.1649, -0.0687, 0.2044], [0.5187, 0.3129, 0.1684]),
        (3, "sharpen", 1.5, [-0.0299, 0.0294, 0.3011], [0.3528, 0.2880, 0.3592]),
    ],
)
def test_a_later_format_opens_whole_and_ends_as_it_did_in_its_release(version, name, shift, bias, prior):
    """The fixtures are from the fourth, the last and the fifth of eight epochs. In the fifth, clusters teach."""
    path = ROOT / f"tests/fixtures/format_{version}_{name}.ckpt"
    stored, opened = torch.load(path, weights_only=True)["callbacks"]["DomainAdaptation"], DomainAdaptation()
    opened.load_state_dict(stored)
    assert stored["format"] == version and opened.diagnosis.reason == stored["diagnosis"]["reason"]
    assert opened.target_prior_interval.equal(stored["priors"]["bounds"])
    opened.write_report("report.html")

    model, source = Model(norm=True), loader(*blobs([40] * 3), batch_size=120)
    resumed = DomainAdaptation(loader(blobs([60, 40, 20], shift=shift, seed=1)[0], batch_size=120))
    fit(model, resumed, source=source, ckpt_path=path, max_epochs=8)
    assert model.head.bias.tolist() == pytest.approx(bias, abs=1e-4)
    assert resumed.target_prior.tolist() == pytest.approx(prior, abs=1e-4)
