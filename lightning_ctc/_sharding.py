"""Works with a model whose weights FSDP2 has sharded. For any other model, everything here is a plain pass-through.

FSDP2 gathers a module's weights when its ``forward`` begins, frees them when that returns, and gathers them again when
a gradient reaches what it returned. Each gather is a collective, so all ranks must call the same modules in the same
order. This is the one file that reads FSDP2's private state.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from lightning_ctc.distributed import gather_objects

T = TypeVar("T")


def is_managed(module: nn.Module) -> bool:
    """Whether FSDP2 swaps this module's own parameters in and out, so that nothing else may put others there."""
    return "_is_fsdp_managed_module" in vars(module)


def own_type(module: Any) -> type:
    """``fully_shard`` gives a module a new class, whose last base is the one that it had."""
    return type(module).__bases__[-1] if hasattr(module, "_get_fsdp_state") else type(module)


def is_sharded(tensor: Any) -> bool:
    # It is slow to import, and whoever made such a tensor has done that.
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def whole(tensor: Any) -> Tensor:
    """Every rank must call it. The gradient that comes back must be the same on all, as a global batch's is."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def own_part(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


@contextmanager
def edited(parameter: Any) -> Iterator[Tensor]:
    """All of its values, to be changed in place, and alike on every rank."""
    values = whole(parameter.detach())
    yield values
    if is_sharded(parameter):
        overwrite(parameter, values)


def overwrite(parameter: Any, values: Tensor) -> None:
    """Each rank keeps its own part of ``values``. A graph that holds the parameter stays valid."""
    if is_sharded(parameter):
        from torch.distributed.tensor import DTensor, Replicate

        mesh = parameter.device_mesh
        everywhere = DTensor.from_local(values.detach().to(mesh.device_type), mesh, [Replicate()] * mesh.ndim)
        values = everywhere.redistribute(mesh, parameter.placements).to_local()
    own_part(parameter).data.copy_(values)


class StoredLayer(NamedTuple):
    """A layer's sharded parameters, which the optimizer steps, whatever FSDP2 has lent the layer in their place."""

    weight: Tensor
    bias: Tensor | None


def stored(layer: Any) -> Any:
    """Call it after :meth:`Shards.release`."""
    return StoredLayer(layer.weight, layer.bias) if layer is not None and is_managed(layer) else layer


class Shards:
    """The modules of a model that were passed to ``fully_shard``. It is false if there are none."""

    def __init__(self, model: nn.Module) -> None:
        self._modules: list[Any] = [module for module in model.modules() if hasattr(module, "_get_fsdp_state")]
        # Outermost first. Modules that were sharded as one list share a state.
        self._states: dict[Any, nn.Module] = {module._get_fsdp_state(): module for module in self._modules}
        self._groups = [group for state in self._states for group in _groups_of(state)]

    def __bool__(self) -> bool:
        return bool(self._modules)

    def parameters(self) -> list[Any]:
        return [held.sharded_param for group in self._groups for held in group.fsdp_params]

    def release(self) -> None:
        """Free the gathered copies. An outermost module would keep its own, and miss a change to its parameters."""
        for module in self._modules:
            module.reshard()

    def on_every_rank(self, holds: bool) -> bool:
        """For a decision after which the ranks would call different modules."""
        return all(gather_objects(holds)) if self else holds

    def kept_gathered(self) -> AbstractContextManager[Any]:
        """For ``torch.autograd.grad``, which would gather on each call, though ranks may make different numbers."""
        if not self._groups:
            return nullcontext()
        stack = ExitStack()
        for group in self._groups:
            _set(stack, group, "reshard_after_backward", False)
        return stack

    @contextmanager
    def extra_pass(self, recorded: Callable[[], Iterable[Any]], *, checks_writes: bool) -> Iterator[None]:
        """Around a pass that may stop in the middle of a module, and may start in the middle of another pass.

        Args:
            recorded: The tensors that have been taken out of the pass so far. Their gradients may go around what a
                module returns, so they too must make it gather its weights.
            checks_writes: Refuse a pass that changes the weights. This waits for the accelerator.
        """
        if not self:
            yield
            return
        sharded = [group for group in self._groups if group.is_sharded]
        before = self._fingerprint() if checks_writes else None
        with ExitStack() as stack:
            for state in self._states:
                if _is_running(state):
                    # FSDP2 then takes the call for a checkpoint's second run, and leaves the outer one as it is.
                    _set(stack, state, "_training_state", type(state._training_state).PRE_BACKWARD)
                else:
                    _follow(stack, state, recorded)
            try:
                yield
            finally:
                for state, module in reversed(self._states.items()):
                    if _is_running(state):
                        state._modules_to_run_forward.clear()
                        state._post_forward(module, (), None)
                for group in sharded:
                    group.reshard()
        if before is not None and not self.on_every_rank(before.equal(self._fingerprint())):
            raise RuntimeError(
                "This `training_step` changes sharded weights before its loss, as a teacher's moving average does."
                " DomainAdaptation also runs it on the target, and cannot undo that under FSDP2. Move the change to"
                " `on_train_batch_end`."
            )

    @contextmanager
    def in_step(self, run: Callable[..., T]) -> Iterator[Callable[..., T]]:
        """Gives ``run``, which ranks may call different numbers of times: one that is done repeats its last call."""
        if not self:
            yield run
            return
        spare: tuple[Any, ...] | None = None

        def is_anyone_busy(arguments: tuple[Any, ...] | None) -> bool:
            nonlocal spare
            spare = arguments or spare
            busy, has_spare = zip(*gather_objects((arguments is not None, spare is not None)), strict=True)
            if any(busy) and not all(has_spare):
                lent = gather_objects(arguments)[busy.index(True)]
                spare = spare or lent
            return any(busy)

        def announced(*arguments: Any) -> T:
            is_anyone_busy(arguments)
            return run(*arguments)

        yield announced
        while is_anyone_busy(None):
            run(*spare or ())

    def _fingerprint(self) -> Tensor:
        sums = [own_part(x).sum(dtype=torch.float32).cpu() for x in self.parameters()]
        return torch.tensor(sums).nan_to_num()


def _groups_of(state: Any) -> list[Any]:
    # Older releases of torch have at most one.
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _is_running(state: Any) -> bool:
    return state._training_state.name == "FORWARD"


def _follow(stack: ExitStack, state: Any, recorded: Callable[[], Iterable[Any]]) -> None:
    """Whatever is recorded between the start and the end of this module's ``forward`` counts as returned by it."""
    begin, end, earlier = state._root_pre_forward, state._register_pre_backward_hook, set[int]()

    def began(*args: Any) -> Any:
        if not state._modules_to_run_forward or len(state._modules_to_run_forward) == len(state._modules):
            earlier.update(map(id, recorded()))
        return begin(*args)

    def ended(output: Any) -> Any:
        for tensor in recorded():
            if id(tensor) not in earlier and isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                tensor.register_hook(state._pre_backward)
        return end(output)

    for name, replacement in (("_root_pre_forward", began), ("_register_pre_backward_hook", ended)):
        vars(state)[name] = replacement
        stack.callback(partial(delattr, state, name))


def _set(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
