"""Every loss, used alone."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_ctc import CDAN, CIC, CTC, DANN, MCC, MMD, AdaptationLoss, Domain, NeighborAgreement
from lightning_ctc._batches import tensors
from tests.helpers import (
    CLASSES,
    FEATURES,
    LOSSES,
    SIZES,
    blobs,
    dense_kernel,
    domains,
    loop_mmd,
    median_sigma,
    scipy_prior,
)

every_loss = pytest.mark.parametrize("make", LOSSES.values(), ids=LOSSES)
PRIOR = torch.tensor([0.6, 0.3, 0.1], dtype=torch.float64)


def default_sigmas(rows):
    return [median_sigma(rows) * scale for scale in (1, 0.5, 0.25)]


def warmed(loss, **options):
    """Some losses remember earlier batches, and say nothing until they have seen one."""
    loss(*domains(**options))
    return loss


def test_mmd_equals_a_double_loop_and_ignores_the_prior():
    source, target = domains()
    expected = loop_mmd(source.features, target.features, default_sigmas(source.features))
    assert MMD(weight=2)(source, target, prior=PRIOR).item() == pytest.approx(2 * expected)


@pytest.mark.parametrize("known", [True, False])
def test_cic_equals_a_double_loop_with_the_known_or_the_optimal_prior(known):
    source, target = domains()
    sigmas = default_sigmas(source.features)
    prior = PRIOR if known else scipy_prior(source.features, source.labels, target.features, sigmas)
    expected = loop_mmd(source.features, target.features, sigmas, prior[source.labels])
    assert CIC(weight=1, joint=False)(source, target, prior=PRIOR if known else None).item() == pytest.approx(expected)


@pytest.mark.parametrize("rows", [12, 300], ids=["one tile", "several"])
@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("bandwidth", [[3.0], [1.5, 3.0, 4.0]])
def test_the_joint_form_equals_one_mmd_a_class_in_value_and_gradient(rows, known, bandwidth):
    source, target = domains(rows, grad=True)
    source = source._replace(labels=(torch.arange(rows) % 4).clamp_max(2))
    loss = CTC(bandwidth=bandwidth, scale_penalty=0, location_penalty=0, **SIZES).double()
    for parameter in (loss.stretch, loss.location):
        nn.init.normal_(parameter, std=0.3)
    value = loss(source, target, prior=PRIOR if known else None)

    floored = torch.tensor([0.25, 0.25, 0.5]).double() + 0.1
    shares = F.normalize(target.logits.detach().exp() * (PRIOR / floored if known else floored**-0.5), p=1)
    expected, moved = 0, loss.scale[source.labels] * source.features + loss.location[source.labels]
    for c, (alpha, w) in enumerate(zip(shares.mean(0), F.normalize(shares.T, p=1), strict=True)):
        own, other = moved[source.labels == c], target.features
        within = dense_kernel(own, own, bandwidth).mean() + w @ dense_kernel(other, other, bandwidth) @ w
        mmd = within - 2 * dense_kernel(own, other, bandwidth).mean(0) @ w
        expected = expected + alpha**2 / max(alpha, 0.25 / 3) * mmd
    inputs = [source.features, target.features, loss.stretch, loss.location]
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(torch.autograd.grad(value, inputs), torch.autograd.grad(expected, inputs))


def test_the_joint_form_sees_swapped_classes_and_no_change_of_balance():
    (x, y), (other, truth) = blobs([60] * 3), blobs([126, 36, 18], seed=1)
    source, logits = Domain(x, labels=y), 20.0 * F.one_hot(truth)
    right, swapped = Domain(other, logits), Domain(other, logits.roll(1, 1))
    assert CIC()(source, swapped) > 10 * CIC()(source, right)
    assert CIC(joint=False)(source, swapped) == CIC(joint=False)(source, right) == CIC()(source, Domain(other))
    assert MMD()(source, right) > 10 * CIC()(source, right)


@pytest.mark.parametrize("balance", [True, False])
def test_cdan_gives_both_domains_one_class_balance_unless_it_is_the_papers(balance):
    """This discriminator reads the class alone, so it beats chance only by a difference in balance."""
    y, predicted = torch.tensor([0] * 2 + [1] * 8), torch.tensor([0] * 7 + [1] * 2 + [2])
    source, target = (Domain(torch.ones(10, 1), 40.0 * F.one_hot(x, 3), x) for x in (y, predicted))
    discriminator = nn.Linear(3, 1, bias=False)
    discriminator.weight.data = torch.tensor([[-1.0, 1.0, -1.0]])
    loss = CDAN(balance=balance, discriminator=discriminator)
    loss(source, target)
    assert loss.terms["cdan_accuracy"] == pytest.approx(0.5 if balance else 0.8)


def test_ctc_with_cdan_alone_in_a_step_estimate_a_planted_prior():
    backbone, head = nn.Sequential(nn.Linear(6, FEATURES), nn.Tanh()), nn.Linear(FEATURES, CLASSES)
    ctc, cdan = CTC(ramp_steps=150, **SIZES), CDAN(ramp_steps=150, **SIZES)
    optimizer = torch.optim.Adam(nn.ModuleList([backbone, head, ctc, cdan]).parameters(), 0.01)
    for seed in range(150):
        (x, y), (other, _) = blobs([20] * 3, seed=seed), blobs([42, 12, 6], shift=0.5, seed=1000 + seed)
        source, target = (Domain(f, head(f), y) for f in (backbone(x), backbone(other)))
        optimizer.zero_grad()
        (F.cross_entropy(source.logits, y) + ctc(source, target, head=head) + cdan(source, target)).backward()
        optimizer.step()
    assert (ctc.target_prior - torch.tensor([0.7, 0.2, 0.1])).abs().sum() < 0.1


def test_ctc_equals_the_papers_three_terms():
    source, target = domains()
    loss = CTC(
        weight=1, joint=False, components=4, preserve=0.5, scale_penalty=0.1, location_penalty=0.2, **SIZES
    ).double()
    for parameter in (loss.stretch, loss.location):
        nn.init.normal_(parameter, std=0.3)
    value = loss(source, target, prior=PRIOR)

    w, g, h, y = loss.projection, loss.scale, loss.location, source.labels
    rows, sigmas = g[y] * (source.features @ w) + h[y], default_sigmas(source.features @ w)
    delta, kernel = (y[:, None] == y).double(), dense_kernel(rows, rows, sigmas[:1])
    expected = {
        "ctc": loop_mmd(rows, target.features @ w, sigmas, PRIOR[y]),
        "ctc_shift": (0.1 * (g[y] - 1).square().sum(1) + 0.2 * h[y].square().sum(1)).mean().item(),
        "ctc_information": 0.5 * 0.01 * (delta @ (kernel + 12 * 0.01 * torch.eye(12)).inverse()).trace().item(),
    }
    assert {name: term.item() for name, term in loss.terms.items()} == pytest.approx(expected)
    assert value.item() == pytest.approx(sum(expected.values()))


def test_the_heads_term_trains_the_head_but_cannot_leak_labels_through_g_and_h():
    source, target = domains()
    loss, head = CTC(joint=False, **SIZES).double(), nn.Linear(FEATURES, CLASSES).double()
    nn.init.normal_(loss.location)
    without = torch.autograd.grad(loss(source, target, prior=PRIOR), loss.location)[0]
    loss(source, target, prior=PRIOR, head=head).backward()
    torch.testing.assert_close(loss.location.grad, without)
    moved = source.features + loss.location.detach()[source.labels]
    torch.testing.assert_close(
        head.weight.grad, torch.autograd.grad(F.cross_entropy(head(moved), source.labels), head.weight)[0]
    )


def reference_mcc(logits):
    p = (logits / 2.5).softmax(1)
    weights = 1 + torch.exp((p * p.log()).sum(1)).detach()
    matrix = (p * weights[:, None]).T @ p
    matrix = matrix / matrix.sum(1, keepdim=True)
    return (matrix.sum() - matrix.trace()) / logits.shape[1]


def test_mcc_equals_the_class_by_class_matrix():
    source, target = domains(grad=True)
    value, expected = MCC()(source, target), reference_mcc(target.logits)
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(torch.autograd.grad(value, target.logits), torch.autograd.grad(expected, target.logits))


def test_mcc_with_memory_is_mcc_while_batches_repeat_and_spares_a_class_absent_from_one():
    source, target = domains(grad=True)
    loss = MCC(memory=0.9)
    for _ in range(3):
        value, expected = loss(source, target), reference_mcc(target.logits)
        torch.testing.assert_close(value, expected)
        torch.testing.assert_close(
            torch.autograd.grad(value, target.logits), torch.autograd.grad(expected, target.logits)
        )

    def pull_toward_class_2(loss):
        loss(source, target._replace(logits=12 * torch.eye(3).double()[torch.arange(10) % 3]))
        logits = (12 * torch.eye(3).double()[torch.arange(10) % 2]).requires_grad_()
        logits.data[0, 2] = 8
        return -torch.autograd.grad(loss(source, target._replace(logits=logits)), logits)[0][0, 2]

    assert pull_toward_class_2(MCC()) > 0 > pull_toward_class_2(MCC(memory=0.9))


def test_neighbor_agreement_equals_a_plain_search():
    (source, earlier), (_, target) = domains(), domains()
    loss = NeighborAgreement(neighbors=3, balance=0.5)
    assert loss(source, earlier) == 0

    def unit(rows):
        return F.normalize(rows - rows.mean(0))

    votes = earlier.logits.softmax(1)
    votes = F.normalize(votes / (votes.mean(0) + 1e-3) ** 0.5, p=1)
    agreements = []
    for row, shares in zip(unit(target.features), target.logits.softmax(1), strict=True):
        nearest = sorted(range(10), key=lambda i, row=row: -(unit(earlier.features)[i] @ row))[:3]
        agreements.append(shares @ votes[nearest].mean(0))
    assert loss(source, target).item() == pytest.approx(1 - torch.stack(agreements).mean().item())


@pytest.mark.parametrize("kind", ["dann", "cdan", "cdan_entropy", "cdan_random"])
def test_adversarial_value_and_its_single_reversal(kind):
    source, target = domains(grad=True)
    width = {"dann": FEATURES, "cdan_random": 16}.get(kind, FEATURES * CLASSES)
    mlp = nn.Sequential(nn.Linear(width, 5), nn.Tanh(), nn.Linear(5, 1)).double()
    options = {
        "mapping": "random" if "random" in kind else "exact",
        "random_features": 16,
        "entropy": "entropy" in kind,
    }
    loss = (
        DANN(discriminator=mlp, **SIZES) if kind == "dann" else CDAN(discriminator=mlp, **options, **SIZES)
    ).double()
    value = loss(source, target, prior=PRIOR, progress=0.1)

    expected = 0
    for domain, label, weights in ((source, 1.0, PRIOR[source.labels]), (target, 0.0, torch.ones(10))):
        f, g = domain.features, domain.logits.softmax(1).detach()
        x = f if kind == "dann" else loss.map(f, g) if "random" in kind else torch.einsum("nc,nf->ncf", g, f).flatten(1)
        weights = weights * (1 + torch.exp((g * g.log()).sum(1))) if "entropy" in kind else weights
        errors = F.binary_cross_entropy_with_logits(mlp(x)[:, 0], torch.full_like(f[:, 0], label), reduction="none")
        expected = expected + (errors * weights).sum() / weights.sum() / 2
    torch.testing.assert_close(value, expected)

    inputs = [source.features, target.features, mlp[0].weight, target.logits]
    ours, plain = (torch.autograd.grad(x, inputs, allow_unused=True) for x in (value, expected))
    strength = 2 / (1 + torch.exp(torch.tensor(-1.0, dtype=torch.float64))) - 1
    torch.testing.assert_close(ours[:3], (-strength * plain[0], -strength * plain[1], plain[2]))
    assert ours[3] is None


@pytest.mark.parametrize("progress", [0.0, 0.5, 1.0])
def test_dann_trusts_an_estimate_more_as_the_run_goes_on(progress):
    source, target = domains()
    loss = DANN(estimator="bbse", **SIZES).double().eval()
    loss.running.estimate = PRIOR
    mixed = torch.full_like(PRIOR, 1 / 3).lerp(PRIOR, 0.9 * progress)
    value, unweighted = loss(source, target, progress=progress), loss(source, target, prior=[1 / 3] * 3)
    torch.testing.assert_close(value, loss(source, target, prior=mixed))
    assert ((value - unweighted).abs() > 1e-7) == (progress > 0)


@pytest.mark.parametrize(("progress", "moves"), [(0.2, False), (0.3, True), (None, True)])
def test_ctcs_shift_waits_for_a_quarter_of_the_run(progress, moves):
    (source, target), loss = domains(grad=True), CTC(preserve=0.1, **SIZES).double()
    loss(source, target, progress=progress).backward()
    assert source.features.grad.any() and loss.location.grad.any() == loss.stretch.grad.any() == moves


@pytest.mark.parametrize("joint", [True, False])
def test_ctc_trains_the_head_on_shifted_rows_and_nothing_else_with_it(joint):
    (source, target), head = domains(grad=True), nn.Linear(FEATURES, CLASSES).double()
    source = source._replace(labels=(torch.arange(12) % 4).clamp_max(2))
    loss = CTC(joint=joint, **SIZES).double().eval()
    nn.init.normal_(loss.location), nn.init.normal_(loss.stretch)
    added = loss(source, target, head=head) - loss(source, target)
    shifted = loss.scale[source.labels] * source.features + loss.location[source.labels]
    shares, weights = torch.tensor([0.25, 0.25, 0.5]).double(), None
    if joint:
        predicted = (target.logits - (shares + 0.1).log() / 2).softmax(1)
        weights, shifted = predicted.mean(0).detach() / (shares + 1 / 3), shifted.detach()
        for label, own in enumerate(predicted.T.detach()):
            is_own = source.labels == label
            shifted[is_own] += own @ target.features.detach() / own.sum() - shifted[is_own].mean(0)
    expected = F.cross_entropy(head(shifted), source.labels, weights)
    torch.testing.assert_close(added, expected)
    ours = torch.autograd.grad(added, [head.weight, source.features, loss.location, loss.stretch])
    torch.testing.assert_close(ours[0], torch.autograd.grad(expected, head.weight)[0])
    assert all(gradient.abs().max() < 1e-12 for gradient in ours[1:])


# With seed 2, a shift that did not wait would give every class the next one's name.
@pytest.mark.parametrize("seed", [0, 2])
def test_on_frozen_features_ctc_leads_the_head_to_the_targets_classes_and_cic_cannot(seed):
    means = 3 * torch.eye(CLASSES, FEATURES)
    # Each class drifts toward the next, and in a direction of its own.
    moved = means.lerp(means.roll(1, 0), 0.4) + means.roll(CLASSES, 1)

    def draw(centres, shares, rows=64):
        labels = torch.multinomial(torch.tensor(shares), rows, True)
        return centres[labels] + 0.4 * torch.randn(rows, FEATURES), labels

    def accuracy(kind):
        torch.manual_seed(seed)
        loss, head = kind(estimator=None, **SIZES), nn.Linear(FEATURES, CLASSES)
        optimizer = torch.optim.Adam(head.parameters(), 0.03)
        for step in range(100):
            (rows, labels), target = draw(means, [1.0] * 3), draw(moved, [0.5, 0.3, 0.2])[0]
            source, target = Domain(rows, head(rows), labels), Domain(target, head(target))
            optimizer.zero_grad()
            (F.cross_entropy(source.logits, labels) + loss(source, target, progress=step / 100, head=head)).backward()
            optimizer.step()
        rows, labels = draw(moved, [0.5, 0.3, 0.2], 2000)
        return (head(rows).argmax(1) == labels).float().mean()

    assert accuracy(CIC) < 0.9 and accuracy(CTC) > 0.97


@pytest.mark.parametrize("name", ["dann", "cdan", "cdan_random"])
def test_a_discriminator_learns_to_separate_separable_domains(name):
    loss = LOSSES[name](**SIZES)
    optimizer = torch.optim.Adam(loss.parameters(), 1e-2)
    for _ in range(60):
        source, target = domains(32, 32, torch.float32)
        optimizer.zero_grad()
        loss(source, target._replace(features=target.features + 2)).backward()
        optimizer.step()
    assert loss.terms[name[:4] + "_accuracy"] > 0.9


@pytest.mark.parametrize("make", [MMD, CIC, CTC, lambda **options: CTC(components=3, preserve=1.0, **options)])
@pytest.mark.parametrize("prior", [None, PRIOR])
def test_gradcheck_in_features_and_parameters(make, prior):
    source, target = domains(9, 4, grad=True)
    loss = make(bandwidth=[1.0, 2.0], **SIZES).double().eval()
    names = [name for name, _ in loss.named_parameters()]

    def call(s, t, *parameters):
        batches = source._replace(features=s), target._replace(features=t)
        return torch.func.functional_call(loss, dict(zip(names, parameters, strict=True)), batches, {"prior": prior})

    assert torch.autograd.gradcheck(call, [source.features, target.features, *loss.parameters()])


@every_loss
@pytest.mark.parametrize(
    "kind", ["constant", "duplicated", "huge", "missing class", "one-hot", "one row", "all ignored"]
)
def test_awkward_batches_give_finite_values_and_gradients(make, kind):
    (fs, gs, y), (ft, gt, _) = domains(dtype=torch.float32)
    fs, ft = {
        "constant": (fs * 0 + 3, ft * 0 + 3),
        "duplicated": (fs[y], fs[y][:10]),
        "huge": (1e4 * fs, 1e4 * ft),
    }.get(kind, (fs, ft))
    gs, gt = (1e4 * gs, 1e4 * gt) if kind == "one-hot" else (gs, gt)
    y = {"missing class": y % 2, "all ignored": y * 0 - 100}.get(kind, y)
    fs, gs, y, ft, gt = (x[:1] if kind == "one row" else x for x in (fs, gs, y, ft, gt))
    loss, leaves = warmed(make(**SIZES), dtype=torch.float32), [x.requires_grad_() for x in (fs, ft, gt)]
    value = loss(Domain(fs, gs, y), Domain(ft, gt))
    value.backward()
    assert value.isfinite()
    assert all(x.grad.isfinite().all() for x in (*leaves, *loss.parameters()) if x.grad is not None)


@every_loss
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_never_reaches_the_computation(make, dtype):
    loss = warmed(make(**SIZES), dtype=torch.float32)
    (fs, gs, y), (ft, gt, _) = domains(dtype=dtype)
    expected = copy.deepcopy(loss)(Domain(fs.float(), gs.float(), y), Domain(ft.float(), gt.float()))
    with torch.autocast("cpu", dtype):
        value = nn.ModuleList([loss]).to(dtype)[0](Domain(fs, gs, y), Domain(ft, gt))
    torch.testing.assert_close(value, expected)


@every_loss
def test_state_continues_through_a_state_dict_and_eval_changes_none(make):
    loss, fresh, batch = make(ramp_steps=10, **SIZES).double(), make(ramp_steps=10, **SIZES).double(), domains()
    warmed(warmed(loss))
    state = copy.deepcopy(loss.state_dict())
    loss.eval()(*domains())
    torch.testing.assert_close(loss.state_dict(), state, atol=0, rtol=0)
    fresh.load_state_dict(state)
    pickled = pickle.loads(pickle.dumps(loss.train()))
    assert fresh(*batch) == loss(*batch) == pickled(*batch)
    assert all(not term.requires_grad and term.ndim == 0 for term in loss.terms.values())


def test_a_loss_that_sized_itself_loads_into_a_new_one():
    loss, fresh = warmed(CIC()), CIC()
    fresh.load_state_dict(loss.state_dict())
    assert torch.equal(fresh.target_prior, loss.target_prior)


@every_loss
def test_ignored_rows_soft_labels_and_target_labels(make):
    loss, (source, target) = warmed(make(**SIZES).double()), domains()
    expected = copy.deepcopy(loss)(source, target, prior=PRIOR)
    padded = Domain(
        *(torch.cat([x, extra]) for x, extra in zip(source, (*domains(3)[0][:2], torch.full((3,), -100)), strict=True))
    )
    for variant in (padded, source._replace(labels=F.one_hot(source.labels).double())):
        labelled = target._replace(labels=torch.full((10,), 99))
        torch.testing.assert_close(copy.deepcopy(loss)(variant, labelled, prior=PRIOR), expected)


@every_loss
def test_every_loss_compiles_to_one_graph(make, monkeypatch):
    # Each pivot is traced anew, and three classes need no more.
    monkeypatch.setattr("lightning_ctc.functional._simplex.BLIND_PIVOTS", 3)
    torch.compiler.reset()
    # Their estimator is slow to trace, and is that of the paper's form and of the projected one.
    loss = make(ramp_steps=4, **SIZES, **({"estimator": None} if make in (CIC, CTC) else {}))
    compiled = torch.compile(copy.deepcopy(loss), fullgraph=True, backend="aot_eager")
    for _ in range(3):
        source, target = domains(dtype=torch.float32, grad=True)
        results = []
        for version in (loss, compiled):
            value = version(source, target)
            results.append((value, torch.autograd.grad(value, target[:2], allow_unused=True, materialize_grads=True)))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_the_ramp_follows_progress_or_a_counter():
    batch, loss = domains(), MMD(ramp_steps=4)
    full = MMD()(*batch)
    for progress in (0, 0.25, 0.5, 0.75, 1, 1):
        expected = full * (2 / (1 + torch.exp(torch.tensor(-10.0 * progress))) - 1)
        torch.testing.assert_close([loss(*batch), MMD()(*batch, progress=progress)], [expected] * 2)


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_w_stays_orthonormal_and_finds_the_invariant_feature(optimizer):
    loss = CIC(components=2, num_features=3, num_classes=2)
    steps = optimizer(loss.parameters(), 0.05, weight_decay=0.1)
    for _ in range(150):
        source, target = torch.randn(64, 3), torch.randn(64, 3) + torch.tensor([0, 0, 3])
        steps.zero_grad()
        loss(Domain(source, labels=(source[:, 0] > 0).long()), Domain(target)).backward()
        steps.step()
    torch.testing.assert_close(loss.projection.T @ loss.projection, torch.eye(2))
    assert loss.projection[2].norm() < 0.15


def test_ctc_recovers_a_planted_per_class_shift_that_cic_cannot_match():
    scale, location = torch.tensor([[1.5, 0.7], [0.6, 1.3]]), torch.tensor([[1.0, -0.8], [-0.7, 1.0]])
    labels, target_labels = torch.arange(300) % 2, (torch.arange(300) >= 210).long()
    centres = torch.tensor([[-4.0, 0], [4, 0]])
    source = Domain(centres[labels] + torch.randn(300, 2), labels=labels)
    rows = (centres[target_labels] + torch.randn(300, 2)) * scale[target_labels] + location[target_labels]
    ctc = CTC(weight=1, scale_penalty=1e-4, location_penalty=1e-5, num_features=2, num_classes=2)
    optimizer = torch.optim.Adam(ctc.parameters(), 0.05)
    for _ in range(250):
        optimizer.zero_grad()
        ctc(source, Domain(rows)).backward()
        optimizer.step()
    assert ctc.terms["ctc"] < CIC(weight=1)(source, Domain(rows)) / 20
    torch.testing.assert_close(ctc.scale.detach(), scale, atol=0.25, rtol=0)
    torch.testing.assert_close(
        (ctc.scale * centres + ctc.location).detach(), scale * centres + location, atol=0.3, rtol=0
    )
    assert ctc.target_prior[0].item() == pytest.approx(0.7, abs=0.03)


@pytest.mark.parametrize("make", [CIC, lambda: DANN(estimator="bbse", num_features=6, num_classes=3)])
def test_a_loss_alone_estimates_the_prior(make):
    loss = make()
    for seed in range(40):
        (x, y), (target, _) = blobs([10, 10, 10], seed=seed), blobs([21, 6, 3], seed=100 + seed)
        loss(Domain(x, x[:, :3], y), Domain(target, target[:, :3]))
    torch.testing.assert_close(loss.target_prior, torch.tensor([0.7, 0.2, 0.1]), atol=0.03, rtol=0)


def test_with_more_classes_than_rows_the_running_estimate_still_finds_the_shift():
    loss, centres = CIC(num_features=40, num_classes=40), 4 * torch.eye(40)
    for _ in range(150):
        y, target_y = torch.randint(40, (32,)), torch.randint(10, (32,))
        loss(
            Domain(centres[y] + torch.randn(32, 40) / 4, labels=y), Domain(centres[target_y] + torch.randn(32, 40) / 4)
        )
    assert loss.target_prior[:10].sum() > 0.8


def test_a_non_finite_term_is_named_and_leaves_the_prior():
    loss, (source, target) = warmed(CIC()), domains()
    before = loss.target_prior
    with pytest.raises(FloatingPointError, match="'cic'"):
        loss(source, target._replace(features=target.features * torch.nan))
    assert torch.equal(loss.target_prior, before)


def test_a_subclass_overrides_one_method():
    class MeanGap(AdaptationLoss):
        def compute(self, source, target, context):
            return {"gap": context.progress * (source.features.mean() - target.features.mean()).square()}

    loss = MeanGap(weight=2)
    assert loss(Domain(torch.zeros(2, 1)), Domain(torch.full((3, 1), 3.0)), progress=0.5) == 9
    assert loss.terms == {"gap": 4.5}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, t: CTC()(s, t), "needs `num_features=` and `num_classes=`"),
        (lambda s, t: CIC(num_features=5)(s, t), "num_features=5, but the model gives 8"),
        (lambda s, t: CIC(components=9, **SIZES), "only 8 features"),
        (lambda s, t: CIC()(s._replace(labels=None), t), "source's labels"),
        (lambda s, t: CIC()(s._replace(labels=s.labels + 1), t), "from 1 to 3"),
        (lambda s, t: CIC()(s._replace(labels=s.labels.float()), t), "never cast"),
        (lambda s, t: CIC()(s._replace(labels=torch.ones(12, 3)), t), "Multi-label"),
        (lambda s, t: CIC()(s, t, prior=[3, 2, 1]), "sum to 1"),
        (lambda s, t: CIC()(s, t, prior=[0.5, 0.5]), "each of the 3 classes"),
        (lambda s, t: CIC()(s, t, progress=7), "from 0 to 1"),
        (lambda s, t: CIC()(s.features, t.features), "Domain"),
        (lambda s, t: CIC()(Domain(s.features, s.labels), t), "labels=y"),
        (lambda s, t: CIC(joint=True)(s, Domain(t.features)), "needs class logits"),
        (lambda s, t: CIC(joint="yes"), "None, True, False"),
        (lambda s, t: MCC()(s, Domain(t.features)), "needs class logits"),
        (lambda s, t: CDAN(mapping="outer"), "'auto', 'exact', 'random'"),
        (lambda s, t: MMD(weight=-1), "at least 0"),
        (lambda s, t: DANN(discriminator=nn.Sequential(nn.Linear(8, 1), nn.Sigmoid())), "must return logits"),
        (lambda s, t: CDAN(discriminator=nn.Linear(8, 1), **SIZES), "width 24"),
    ],
)
def test_bad_use_names_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(*domains())


def test_parameters_that_appear_only_when_state_is_loaded_are_named():
    with pytest.warns(UserWarning, match="never train them. Pass `num_features=`"):
        DANN().load_state_dict(DANN(**SIZES).state_dict())


@pytest.mark.parametrize("estimator", ["mmd", "mlls"])
def test_state_from_another_device_moves_to_the_losss(estimator):
    stored, loss = warmed(CIC(estimator=estimator, **SIZES)), CIC(estimator=estimator, **SIZES).to("meta")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*meta parameter")
        loss.running.estimator.load_state_dict(stored.running.estimator.state_dict())
    assert {x.device.type for x in tensors(loss.running.estimator.metric_state)} == {"meta"}
