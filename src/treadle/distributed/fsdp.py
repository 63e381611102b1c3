"""FSDP2, made safe for ranks that do different things.

FSDP needs every rank to enter the same blocks in the same order. So before each block the ranks
say which one they want next, and a rank that wants another (or has no data) passes a dummy
through it. That keeps the collectives matched in forward and, by autograd's order, in backward.
"""

import fnmatch
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.weak import WeakTensorKeyDictionary

from treadle.distributed.reducers import AllReduce, norm_of_shards
from treadle.distributed.world import World
from treadle.errors import ConfigError, listing
from treadle.system.torch_private import is_sharded, leaves


def find_blocks(model: nn.Module, patterns: list[str]) -> list[nn.Module]:
    """The outermost submodules that match by class name or by path."""
    if not patterns:
        raise ConfigError(
            "strategy: fsdp needs distributed.blocks: the class names or paths of what to shard, "
            "such as [Block] or ['layers.*']."
        )
    callable_modules = {
        path: module
        for path, module in model.named_modules()
        if path and not isinstance(module, nn.ModuleList | nn.ModuleDict)
    }
    matched = set()
    for pattern in patterns:
        found = {
            path
            for path, module in callable_modules.items()
            if fnmatch.fnmatchcase(path, pattern) or pattern in _class_names(module)
        }
        if not found:
            raise ConfigError(
                f"'{pattern}' in distributed.blocks matches no submodule. The model has: "
                f"{listing(callable_modules)}."
            )
        matched |= found
    return [
        module
        for path, module in callable_modules.items()
        if path in matched and not any(path.startswith(f"{outer}.") for outer in matched)
    ]


def _class_names(module: nn.Module) -> list[str]:
    return [cls.__name__ for cls in type(module).__mro__]


def shard(
    model: nn.Module, blocks: list[nn.Module], world: World, device: torch.device, wire: Any
) -> "Sharded":
    """Sharding cannot be undone, so a model keeps its sharding for later fits."""
    if "_treadle_fsdp" not in vars(model):
        vars(model)["_treadle_fsdp"] = Sharded(model, blocks, world, device, wire)
    sharded: Sharded = vars(model)["_treadle_fsdp"]
    return sharded


class _Root(nn.Module):
    """Its forward is the step, so the parameters outside the blocks are whole throughout."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()


class Sharded(AllReduce):
    """Complex and scalar parameters cannot be sharded. They stay whole, and are all-reduced."""

    name = "fsdp"

    def __init__(
        self,
        model: nn.Module,
        blocks: list[nn.Module],
        world: World,
        device: torch.device,
        wire: Any,
    ) -> None:
        super().__init__(world, wire)
        self.divisor, self._device, self._blocks = world.size, device, blocks
        self.reduce_each_batch = False
        self.mesh = init_device_mesh(device.type, (world.size,))
        before = dict(model.named_parameters())
        whole = {p for p in before.values() if not p.is_floating_point() or not p.ndim}
        options: dict[str, Any] = {"mesh": self.mesh}
        options["mp_policy"] = MixedPrecisionPolicy(reduce_dtype=wire)
        if whole:
            options["ignored_params"] = whole
            for param in whole:
                param.data = param.data.to(device)
        self._root: Any = _Root(model)
        for module in [*blocks, self._root]:
            fully_shard(module, **options)
        after = dict(model.named_parameters())
        if set(after) != set(before):
            raise ConfigError(
                f"a block shares {listing(set(after) - set(before))} with another part of the "
                "model, which FSDP cannot shard. Leave it out of distributed.blocks."
            )
        # Weakly, so that the whole parameters are freed unless an optimiser still holds them.
        self._replacements = WeakTensorKeyDictionary(
            {before[name]: after[name] for name in before if before[name] is not after[name]}
        )
        self._names = {id(param): name for name, param in after.items()}
        self._paths = {module: f"{path}." * bool(path) for path, module in model.named_modules()}
        inner = {module for block in blocks for module in block.modules()}
        self._outer = [module for module in self._paths if module not in inner]
        self._watched: set[int] = set()
        self._used: set[str] = set()
        self._announcing = False
        self._dummies: list[Tensor] = []
        self._outputs: list[Tensor] = []
        for index, block in enumerate(blocks):
            announce = functools.partial(self._announce, index)
            block.register_forward_pre_hook(announce, prepend=True, with_kwargs=True)
            block.register_forward_hook(self._after_block, prepend=True)

    def current(self, param: Tensor) -> Tensor:
        """What the model now holds in place of a parameter that it had before sharding."""
        shard: Tensor = self._replacements.get(param, param)
        return shard

    def begin(self, phase: str, params: list[Tensor]) -> None:
        self._used.clear()

    def passes(self, micro_batches: int) -> int:
        return int(self.world.max([micro_batches])[0])

    def wrap(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return functools.partial(self._forward, step)

    def idle(self) -> None:
        """Take this rank's part in a forward pass for which it has no batch."""
        self._forward(lambda batch: None, None)

    def _forward(self, step: Callable[[Any], Any], batch: Any) -> Any:
        output = None
        failures: list[Exception] = []

        def run() -> Tensor:
            nonlocal output
            self._dummies, self._outputs, self._announcing = [], [], True
            try:
                try:
                    output = step(batch)
                except Exception as error:
                    if torch.is_grad_enabled():
                        raise
                    failures.append(error)  # An evaluation goes on until all ranks know of it.
                self._wait_for(len(self._blocks), False)
            finally:
                self._announcing = False
            self._outer_params = self._watch(self._outer)
            # Made last, so that FSDP's hook on it is the first thing in backward.
            return torch.zeros((), device=self._device, requires_grad=True) * 1

        self._anchor = self._root(run)
        if not torch.is_grad_enabled():
            self._root.reshard()
        if failures:
            raise failures[0]
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _announce(self, index: int, block: nn.Module, args: Any, kwargs: Any) -> None:
        if self._announcing:  # Not in a dummy pass, nor when checkpointing recomputes.
            tracked = any(isinstance(x, Tensor) and x.requires_grad for x in leaves((args, kwargs)))
            self._wait_for(index, tracked)

    def _wait_for(self, index: int, tracked: bool) -> None:
        """Pass dummies through the blocks that other ranks want first."""
        wish = index * 4 + torch.is_grad_enabled() * 2 + (tracked and torch.is_grad_enabled())
        while (first := -int(self.world.max([-wish])[0])) != wish and first < 4 * len(self._blocks):
            self._pass_dummy(self._blocks[first // 4], bool(first & 2), bool(first & 1))

    def _pass_dummy(self, block: nn.Module, with_grad: bool, tracked: bool) -> None:
        def forward(x: Tensor) -> Tensor:
            return x + torch.zeros_like(x, requires_grad=with_grad)

        own = vars(block).get("forward")
        block.forward, self._announcing = forward, False
        try:
            with torch.set_grad_enabled(with_grad):
                dummy = block(torch.zeros((), device=self._device, requires_grad=tracked) * 1)
        finally:
            self._announcing = True
            vars(block).pop("forward")
            if own is not None:
                block.forward = own
        if dummy.requires_grad:
            self._dummies.append(dummy)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_block(self, block: nn.Module, args: Any, output: Any) -> None:
        params = self._watch(list(block.modules()))
        for tensor in leaves(output):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(lambda _: _fill_gradients(params))
                self._outputs.append(tensor)

    def _watch(self, modules: list[nn.Module]) -> list[Tensor]:
        """The gathered parameters of these modules, each set to report when it is used."""
        found: list[Tensor] = []
        for module in modules:
            for key, param in module.named_parameters(recurse=False):
                if param.requires_grad and id(param) not in self._names:
                    found.append(param)
                    if id(param) not in self._watched:
                        self._watched.add(id(param))
                        name = self._paths[module] + key
                        param.register_post_accumulate_grad_hook(
                            lambda _, n=name: self._used.add(n)
                        )
        return found

    def backward(self, loss: Tensor | None, coefficient: float, last: bool) -> None:
        self._root.set_requires_gradient_sync(last or self.reduce_each_batch)
        _fill_gradients(self._outer_params)
        roots = [self._anchor, *self._dummies]
        seeds = [torch.zeros_like(root) for root in roots]
        used = set(self._used)
        if loss is None:  # Blocks that ran before the step gave up still owe their backward.
            roots += self._outputs
            seeds += [torch.zeros_like(output) for output in self._outputs]
        else:
            roots.append(loss)
            seeds.append(torch.full_like(loss, coefficient * self.divisor))
        self._dummies, self._outputs = [], []
        torch.autograd.backward(roots, seeds)
        if loss is None:
            self._used = used

    def used(self, params: list[Tensor]) -> list[bool]:
        return [
            self._names[id(p)] in self._used if is_sharded(p) else p.grad is not None
            for p in params
        ]

    def all_reduce(self, params: list[Tensor], packed: Tensor) -> Tensor:
        return super().all_reduce([param for param in params if not is_sharded(param)], packed)

    def norm(self, params: list[Tensor]) -> float:
        (shards,) = self.world.sum([float(norm_of_shards(params)) ** 2])
        return math.hypot(super().norm(params), math.sqrt(shards))


def _fill_gradients(params: list[Tensor]) -> None:
    """FSDP reduces only the gradients that exist, and the ranks must agree on which those are."""
    for param in params:
        if param.grad is None:
            param.grad = torch.zeros(param.shape, dtype=param.dtype, device=param.device)
