import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_ctc import CDAN, CIC, CTC, Discriminator, DomainAdaptation
from tests.helpers import (
    SIZES,
    Model,
    Spy,
    assert_same_weights,
    domains,
    fit,
    target_loader,
    target_rows,
    without_verdicts,
)
from tests.processes import apart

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
sys.modules.update({name: None for name in sys.modules if name.startswith(("lightning_ctc", "geoopt"))})
class Mine(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.head, self.backbone = nn.Linear(8, 3), nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh())
torch.load("saved/step=16.ckpt", weights_only=True)
model = Mine.load_from_checkpoint("saved/step=16.ckpt", strict=True).eval()
torch.save(model.head(model.backbone(torch.ones(1, 6))), "logits.pt")
"""
    apart(exec, program, {})
    torch.testing.assert_close(torch.load("logits.pt"), model.eval()(torch.ones(1, 6)))
