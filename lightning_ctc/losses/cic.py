"""Conditional invariant components (Gong et al. 2016)."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

from lightning_ctc._checks import check_choice, check_count, check_non_negative, check_share
from lightning_ctc.distributed import world_size
from lightning_ctc.domain import Domain
from lightning_ctc.functional._kernel import GaussianKernel
from lightning_ctc.functional._labels import as_class_logits
from lightning_ctc.functional._mmd import as_sigmas
from lightning_ctc.functional._prior import row_weights, solve_prior
from lightning_ctc.functional._tensors import full_precision, normalize, scale_gradient
from lightning_ctc.functional._transfer import between_sources, joint_factors, lost_information, predictor_weights
from lightning_ctc.losses.base import AdaptationLoss
from lightning_ctc.losses.context import (
    Context,
    ignores_balance,
    row_mass,
    shard_of,
    source_error,
    target_classes,
    unshared,
    unweighted_classes,
)
from lightning_ctc.losses.mmd import bandwidths, batch_kernel, discrepancy
from lightning_ctc.losses.projection import Projection
from lightning_ctc.priors.base import PriorEstimator

#: With this many source rows a class the batch's QP is used alone; with one or fewer, the running estimate is.
ROWS_FOR_BATCH_PRIOR = 3
#: CTC's G and H wait for this share of the run, or they absorb a shift that the backbone could have removed, and
#: lead a fresh head to the wrong clusters.
SHIFT_DELAY = 0.25
#: Multiplies the joint form, so that one `weight` suits both forms.
JOINT_SCALE = 0.1
#: Up to this many rows, every rank computes the joint form's whole kernel, which spares a collective.
MOST_UNSHARED_ROWS = 4096


class CIC(AdaptationLoss):
    """Conditional invariant components: an :class:`MMD` that allows the target another class balance, alpha.

    **The paper's form** reweights the source, which has ``n_c`` rows of class c, against m target rows:

        cic   = v' K v, where v is alpha[c] / n_c on source rows and -1 / m on target rows
        alpha = the known prior, or else the minimiser of that on the simplex

    Alpha is solved on each batch, as a QP in the kernel's class-by-class means: a slowly updated alpha would confirm
    itself, as the features move to fit it. From three source rows a class down to one, the running estimate takes over.

    **The joint form** matches each class by itself, so a change of balance pulls no class onto another. The paper
    bounds the target's error by the distance between the joint distributions of features and label, but matches only
    marginals. Here predictions g stand in for the target's labels, as in CDAN, and the kernel is ``k(z, z') <g, g'>``:

        cic   = 0.1 sum_c alpha[c] MMD^2(source rows of c, target rows weighted by g[c])
        g     = softmax(logits - b / 2), detached; softmax(logits - b + log prior) if known
        b     = log(p_S + 0.3 / classes), where p_S is the source's prior
        alpha = the batch's mean g

    Only half of b is taken out, or a very rare class could claim the target. A class that the source's batch lacks is
    left out, and one below a quarter of an even share counts in proportion to alpha squared. Memory is linear in the
    rows. Either form is weak on pretrained features, which a low learning rate hardly moves: use :class:`CTC` there.

    **With** ``components``, the rows are ``z = W'x`` with ``W'W = I``. W is a free matrix, retracted onto the Stiefel
    manifold by QR on every call, so any optimizer can train it. The head reads raw features, so W could hide a shift
    that the head still suffers. To prevent that, given a linear head that reads the aligned features:

    - The term ``cic_head`` trains the head and W on the source's aligned rows, as strongly as the task loss once the
      ramp is up. The features are detached there, or the backbone would get that loss twice. As the paper does for
      its predictor, the joint form weighs those rows toward the target's balance: by ``alpha / (p_S + 1 / classes)``.
    - The callback starts W from the head's strongest directions, and folds ``W W'`` into the head's weight after each
      step, so the saved model needs nothing else.

    Gong et al., "Domain Adaptation with Conditional Transferable Components", ICML 2016. The joint form is kin to Long
    et al., "Deep Transfer Learning with Joint Adaptation Networks", ICML 2017, and to the local MMD of Zhu et al.,
    "Deep Subdomain Adaptation Network for Image Classification", IEEE TNNLS 2020. The arguments not listed here are
    :class:`AdaptationLoss`'s.

    Args:
        joint: Which form. By default the joint one, if the target has logits and the callback has no ``prior=None``.
        components: The width of z; ``None`` for no projection.
        preserve: The weight of ``eps Tr[L (K_S + n eps I)^-1]``, which keeps the rows informative of their labels. K_S
            is the kernel of at most 1,024 source rows, L their labels' delta kernel, and eps 0.01. The paper's is 1e-3.
        between_sources: With several sources, the weight of the MMD² between each source's classes and the same
            classes of all sources. Both sides have labels, so no prediction stands in for one.
        bandwidth: Sigma, or several. By default, the median distance between source rows, a half and a quarter of it.
        delay: The share of the run that passes before the ramp begins.

    Example:
        A change of balance alone costs nothing, unless the prior is wrong.

        >>> import torch
        >>> source = Domain(torch.tensor([[0.0], [9.0]]), labels=torch.tensor([0, 1]))
        >>> target = Domain(source.features[[0, 0, 0, 1]])
        >>> [round(CIC()(source, target, prior=prior).item(), 2) for prior in ([0.75, 0.25], [0.5, 0.5])]
        [0.0, 0.94]
    """

    _ramps = True
    _needs_labels = True
    _term: ClassVar[str] = "cic"

    def __init__(
        self,
        *,
        weight: float = 10.0,
        joint: bool | None = None,
        components: int | None = None,
        preserve: float = 0.0,
        between_sources: float = 0.0,
        bandwidth: float | Sequence[float] | None = None,
        delay: float = 0.0,
        ramp_steps: int | None = None,
        num_features: int | None = None,
        num_classes: int | None = None,
        estimator: str | PriorEstimator | None = "mmd",
    ) -> None:
        super().__init__(
            weight=weight,
            ramp_steps=ramp_steps,
            num_features=num_features,
            num_classes=num_classes,
            estimator=estimator,
        )
        check_count(components=components)
        check_non_negative(preserve=preserve, between_sources=between_sources)
        check_share(delay=delay)
        check_choice("joint", joint, (None, True, False))
        self.joint, self.components, self.preserve, self.delay = joint, components, preserve, delay
        self.between_sources, self._needs_logits = between_sources, bool(joint)
        self.bandwidth = None if bandwidth is None else as_sigmas(bandwidth)
        self.subspace: Projection | None = None
        self._build_if_sized()

    @property
    def projection(self) -> Tensor | None:
        """W, ``(features, components)``, with orthonormal columns. A head should read ``features @ W @ W.T``."""
        return None if self.subspace is None else self.subspace()

    def compute(self, source: Domain, target: Domain, context: Context) -> dict[str, Tensor]:
        classes, basis = context.classes, self.projection
        assert classes is not None
        own = unweighted_classes(context)
        has_logits = target.logits is not None and not context.regression
        is_joint = has_logits and (not ignores_balance(context) if self.joint is None else self.joint)
        if is_joint and len(source.features) + len(target.features) <= MOST_UNSHARED_ROWS:
            context = unshared(context)
        # A rank's kernel rows give the parameters only its share of their gradient, which DDP will then average.
        ranks = world_size() if shard_of(context) else 1
        trains_shift = context.progress >= SHIFT_DELAY
        rows, target_rows = self._transform(source.features, target.features, own, basis, ranks, trains_shift)
        projected = source.features if basis is None else source.features.detach() @ basis.detach()
        sigma, scales = bandwidths(self.bandwidth, projected, row_mass(context))
        predicted = target_classes(target.logits, context) if is_joint and target.logits is not None else None
        if predicted is not None:
            factors = joint_factors(classes, own.sum(0), predicted)
            kernel = batch_kernel(rows, target_rows, sigma, scales, context, factors=factors)
            terms = {self._term: JOINT_SCALE * kernel.quadratic_form(factors.new_ones(len(factors)))}
        else:
            kernel = batch_kernel(rows, target_rows, sigma, scales, context, keep=True)
            terms = {self._term: discrepancy(kernel, self._source_weights(kernel, classes, context))}

        if self.between_sources and context.sources is not None:
            apart = between_sources(
                source.features if basis is None else source.features @ basis, own, context.sources, sigma
            )
            terms[f"{self._term}_sources"] = self.between_sources * JOINT_SCALE * apart
        if self.preserve:
            used = (row_mass(context) > 0).to(own)
            rows = self._transform(source.features, target.features, own, basis, trains_shift=trains_shift)[0]
            terms[f"{self._term}_information"] = self.preserve * lost_information(rows, own, sigma, used)
        if context.head is not None and self._has_parameters() and self.weight:
            # The head reads raw features, so W, G and H could hide a shift that it still suffers.
            # The features are detached, or the backbone would get the task loss twice, and align half as hard.
            rows, target_rows = self._transform(source.features.detach(), target.features, own, basis, 1, False)
            if predicted is not None and not context.multilabel:
                rows = self._for_head(rows, target_rows, predicted, context)
                classes = classes * predictor_weights(classes, predicted.mean(0))
            logits = full_precision(as_class_logits(context.head(rows if basis is None else rows @ basis.T)))
            terms[f"{self._term}_head"] = source_error(logits, classes, context) / self.weight
        return terms

    def _for_head(self, rows: Tensor, target_rows: Tensor, predicted: Tensor, context: Context) -> Tensor:
        """The aligned source rows, as the joint form trains the head on them."""
        return rows

    def _source_weights(self, kernel: GaussianKernel, classes: Tensor, context: Context) -> Tensor:
        if context.prior is None or context.multilabel:
            # Sets of labels are too many for a batch's QP.
            weights = context.source_weights()
            assert weights is not None
            return weights
        trust = min(1.0, max(0.0, (classes.shape[0] / classes.shape[1] - 1) / (ROWS_FOR_BATCH_PRIOR - 1)))
        if context.prior_is_known and trust > 0:
            return row_weights(classes, context.prior)
        running = context.source_weights() if trust < 1 else None
        if running is not None and trust == 0:
            return running
        batch = row_weights(classes, solve_prior(kernel, classes))
        return batch if running is None else normalize(running).lerp(batch, trust)

    def _transform(
        self,
        source: Tensor,
        target: Tensor,
        classes: Tensor,
        basis: Tensor | None,
        gradient_factor: int = 1,
        trains_shift: Tensor | bool = True,
    ) -> tuple[Tensor, Tensor]:
        if basis is None:
            return source, target
        basis = scale_gradient(basis, gradient_factor)
        return source @ basis, target @ basis

    def _as_compared(self, source: Domain, target: Domain, classes: Tensor) -> tuple[Domain, Domain]:
        rows, target_rows = self._transform(source.features, target.features, normalize(classes), self.projection)
        return Domain(rows, source.logits, source.labels), Domain(target_rows, target.logits)

    def _is_default_estimator(self, estimator: str | PriorEstimator) -> bool:
        return isinstance(estimator, str) and estimator == "mmd"

    def _has_parameters(self) -> bool:
        return self.components is not None

    def _build(self, num_features: int, num_classes: int) -> None:
        if self.components is not None:
            self.subspace = Projection(num_features, self.components)
