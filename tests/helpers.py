"""Known shifts, small models and slow, plain references."""

import copy
import math
import struct
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ctc import (
    CDAN,
    CIC,
    CTC,
    DANN,
    MCC,
    MMD,
    AdaptationLoss,
    ClusterAgreement,
    Domain,
    Entropy,
    NeighborAgreement,
)

ROOT = Path(__file__).parent.parent
WIDTH, FEATURES, CLASSES = 6, 8, 3
SIZES = {"num_features": FEATURES, "num_classes": CLASSES}
#: Without labels, most shifts rightly leave the prior's intervals wide.
WIDE_INTERVALS = "The estimated target prior is unreliable"
VERDICTS = f"{WIDE_INTERVALS}|The target's predictions collapsed|The discriminator won"
#: A run of this many steps should learn, so it fails its test if it collapses.
ENOUGH_STEPS = 50

LOSSES = {
    "mmd": MMD,
    "cic": CIC,
    "cic_paper": lambda **sizes: CIC(joint=False, **sizes),
    "ctc": CTC,
    "ctc_projected": lambda **sizes: CTC(components=4, preserve=0.1, **sizes),
    "dann": DANN,
    "cdan": CDAN,
    "cdan_random": lambda **sizes: CDAN(mapping="random", random_features=32, **sizes),
    "mcc": MCC,
    "running_mcc": lambda **sizes: MCC(memory=0.9, **sizes),
    "neighbors": NeighborAgreement,
    "clusters": lambda **sizes: ClusterAgreement(weight=1.0, delay=0.1, refit_steps=1, **sizes),
    "entropy": lambda **sizes: Entropy(weight=1.0, delay=0.1, **sizes),
}


def sharpening_losses():
    """Those that the default recipe sharpens with."""
    return [MCC(temperature=2.3, memory=0.9), NeighborAgreement(), ClusterAgreement(), CIC(delay=0.25)]


def as_it_trains(model, adapt):
    """A copy of the model, less its correction."""
    copied, weights = copy.deepcopy(model), model.state_dict()
    for replaced in adapt.state_dict()["replaced"]:
        weights |= {name: before for name, (before, _) in replaced.items()}
    copied.load_state_dict(weights)
    return copied


def blobs(counts, *, shift=0.0, seed=0, spread=0.7):
    """Shuffled Gaussian classes on the first axes; ``shift`` moves all of them the same way."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.repeat_interleave(torch.tensor(counts))
    y = y[torch.randperm(len(y), generator=generator)]
    x = 3 * F.one_hot(y, WIDTH) + spread * torch.randn(len(y), WIDTH, generator=generator)
    return x + shift * torch.tensor([1.0, -1.0, 0.0, 1.0, -1.0, 0.5]), y


class Rows(TensorDataset):
    """Gives the same rows, with one indexing operation a batch."""

    def __getitems__(self, indices):
        return list(zip(*(tensor[indices].unbind() for tensor in self.tensors), strict=True))


def loader(*tensors, batch_size=12, **options):
    return DataLoader(Rows(*tensors), batch_size, **options)


def source_loader(batch_size=12):
    return loader(*blobs([16, 16, 16]), batch_size=batch_size)


def target_rows(rows=12):
    return blobs([rows // 2, rows // 3, rows - rows // 2 - rows // 3], shift=0.7, seed=1)[0]


def target_loader(rows=12, batch_size=12):
    """By default one batch holds every row, so their order cannot matter."""
    return loader(target_rows(rows), batch_size=batch_size)


def domains(n=12, m=10, dtype=torch.float64, grad=False):
    def draw(*shape):
        return torch.randn(*shape, dtype=dtype).requires_grad_(grad)

    source = Domain(draw(n, FEATURES), draw(n, CLASSES), torch.arange(n) % CLASSES)
    return source, Domain(draw(m, FEATURES), draw(m, CLASSES))


class Layers:
    """Mixed into either package's LightningModule."""

    def __init__(self, norm=False, dropout=0.0, outputs=CLASSES, seed=0, lr=0.05):
        super().__init__()
        torch.manual_seed(seed)
        self.lr = lr
        # The head comes first, so that finding it cannot rely on the order of definition.
        self.head = nn.Linear(FEATURES, outputs)
        middle = nn.BatchNorm1d(FEATURES) if norm else nn.Identity()
        self.backbone = nn.Sequential(nn.Linear(WIDTH, FEATURES), middle, nn.Tanh(), nn.Dropout(dropout))

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Model(Layers, L.LightningModule):
    pass


def make_trainer(*callbacks, package=L, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    limit = {} if {"max_epochs", "max_steps"} & options.keys() else {"max_steps": 4}
    return package.Trainer(callbacks=list(callbacks), enable_model_summary=False, **quiet | limit | options)


@contextmanager
def without_verdicts(verdicts=VERDICTS):
    """A run of a few steps rightly ends by distrusting itself. tests/reporting checks when it should."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", verdicts)
        yield


def fit(model, *callbacks, source=None, validation=None, ckpt_path=None, **options):
    trainer = make_trainer(*callbacks, **options)
    with without_verdicts(VERDICTS if trainer.max_steps < ENOUGH_STEPS else WIDE_INTERVALS):
        trainer.fit(model, source_loader() if source is None else source, validation, ckpt_path=ckpt_path)
    return trainer


def accuracy(model, x, y):
    with torch.no_grad():
        return (model.eval()(x).argmax(1) == y).float().mean().item()


def assert_same_weights(first, second, atol=1e-5):
    theirs = second.state_dict()
    for name, value in first.state_dict().items():
        torch.testing.assert_close(
            value, theirs[name], atol=atol, rtol=0, msg=lambda text, name=name: f"{name}: {text}"
        )


def assert_untouched(model):
    for module in model.modules():
        assert not {"forward", "training_step", "manual_backward"} & vars(module).keys()
        assert not module._forward_hooks and not module._forward_pre_hooks


def gaussian(a, b, sigmas):
    return sum(math.exp(-(math.dist(a, b) ** 2) / (2 * sigma**2)) for sigma in sigmas) / len(sigmas)


def loop_mmd(source, target, sigmas, weights=None, unbiased=False):
    weights = [1.0] * len(source) if weights is None else weights.tolist()
    s = [(row, w / sum(weights)) for row, w in zip(source.tolist(), weights, strict=True)]
    t = [(row, 1 / len(target)) for row in target.tolist()]

    def block(first, second):
        skip = unbiased and first is second
        pairs = ((a, b) for i, a in enumerate(first) for j, b in enumerate(second) if not (skip and i == j))
        total = sum(a[1] * b[1] * gaussian(a[0], b[0], sigmas) for a, b in pairs)
        return total / (1 - sum(w * w for _, w in first)) if skip else total

    return block(s, s) + block(t, t) - 2 * block(s, t)


def median_sigma(rows):
    return torch.pdist(rows.detach()).quantile(0.5).item()


def dense_kernel(first, second, sigmas):
    squares = (first[:, None] - second).square().sum(2)
    return sum(torch.exp(-squares / (2 * sigma**2)) for sigma in sigmas) / len(sigmas)


def scipy_simplex(objective, size):
    from scipy.optimize import minimize

    constraint = {"type": "eq", "fun": lambda x: x.sum() - 1}
    start, options = [1 / size] * size, {"ftol": 1e-15, "maxiter": 1000}
    return minimize(objective, start, method="SLSQP", bounds=[(0, 1)] * size, constraints=constraint, options=options)


def scipy_prior(source, labels, target, sigmas):
    groups = F.one_hot(labels).double() / labels.bincount().clamp_min(1)
    a = (groups.T @ dense_kernel(source, source, sigmas) @ groups).detach().numpy()
    b = (groups.T @ dense_kernel(source, target, sigmas).mean(1)).detach().numpy()
    return torch.tensor(scipy_simplex(lambda x: x @ a @ x - 2 * b @ x, len(b)).x)


PRIOR = [0.6, 0.3, 0.1]


class HandWritten(Model):
    """What a user would write without the callback."""

    def __init__(self, align, policy="joint", prior=PRIOR, **options):
        super().__init__(**options)
        self.align, self.policy, self.prior = align, policy, prior

    def features(self, x):
        if self.policy == "joint":
            return self.backbone(torch.cat([x, target_rows()])).split([len(x), 12])
        norm, parts = self.backbone[1], []
        for domain, rows in (("source", x), ("target", target_rows())):
            norm.track_running_stats = domain == "source"
            parts.append(self.backbone(rows))
        return parts

    def training_step(self, batch, batch_idx):
        fs, ft = self.features(batch[0])
        source, target = Domain(fs, self.head(fs), batch[1]), Domain(ft, self.head(ft))
        extra = self.align(source, target, prior=self.prior, progress=self.global_step / 4, head=self.head)
        return F.cross_entropy(source.logits, batch[1]) + extra


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05)


class Adam(Model):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01, fused=True)


class Spy(AdaptationLoss):
    def __init__(self):
        super().__init__()
        self.progress, self.dtypes = [], set()

    def compute(self, source, target, context):
        self.progress.append(context.progress.item())
        self.dtypes.add((source.features @ target.features.T).dtype)
        return {"spy": 0 * source.features.sum()}


class Manual(Model):
    """Two optimizers, and perhaps an unrelated backward pass first."""

    def __init__(self, unrelated=False, **options):
        super().__init__(**options)
        self.automatic_optimization = False
        self.unrelated = torch.ones((), requires_grad=True) if unrelated else None

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        if self.unrelated is not None:
            self.manual_backward(self.unrelated.square())
        self.manual_backward(super().training_step(batch, batch_idx))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return sgd(self.backbone.parameters()), sgd(self.head.parameters())


class Poisoned(torch.utils.data.Dataset):
    """Twelve target rows, which in one training step are multiplied by `value`."""

    def __init__(self, bad_pass, value):
        self.bad_pass, self.value, self.fetched = bad_pass, value, 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if not any(frame.f_code.co_filename.endswith("stream.py") for frame, _ in traceback.walk_stack(None)):
            return target_rows()[index]
        self.fetched += 1
        return target_rows()[index] * (self.value if (self.fetched - 1) // 12 == self.bad_pass else 1)


def scaled():
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1024.0))]}


def wandb_records(run):
    """A run's file is a LevelDB log: 32 KiB blocks of fragments, each after a checksum, a length and a type."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, records, pending = next(run.glob("*.wandb")).read_bytes(), 7, [], b""
    while position + 7 <= len(data):
        if -position % 32768 < 7:
            position += -position % 32768
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending, position = pending + data[position + 7 : position + 7 + length], position + 7 + length
        if kind in (1, 4):
            records.append(Record.FromString(pending))
            pending = b""
    return records
