"""FSDP2, made safe for ranks that do different things.

FSDP needs every rank to enter the same blocks in the same order. So before each block the ranks
say which one they want next, and a rank that wants another (or has no data) passes a dummy
through it. That keeps the collectives matched in forward and, by autograd's order, in backward.
With `same_blocks`, they say so only in a step in which some rank has fewer batches.

On a DTensor, `normal_` gives every shard the same numbers or every replica other ones, and
`weight[0].zero_()` writes to a copy. So each call gets its one tensor whole, and each rank keeps
its share of the outcome. The weights are then those of one process, on any mesh.
"""

import contextlib
import datetime
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from treadle.config import Interval
from treadle.config.options import DistributedConfig
from treadle.distributed.reducers import AllReduce, Losses, Tally, Totals, squared_shards
from treadle.distributed.stand_ins import share_of, whole
from treadle.distributed.world import World
from treadle.errors import ConfigError, listing
from treadle.system import blocks
from treadle.system.snapshot import Snapshot
from treadle.system.torch_private import (
    forward_hooks,
    hiding_hooks,
    is_sharded,
    local,
    mark_as_sharded,
)
from treadle.system.trees import leaves, map_leaves

# These functions need no values, or give another name for the same shards.
_PASSED_ON = {
    *("size", "dim", "numel", "stride", "__len__", "__hash__", "element_size"),
    *("is_floating_point", "is_complex", "requires_grad_", "detach", "__get__", "__set__"),
}


def find_blocks(model: nn.Module, patterns: list[str]) -> list[nn.Module]:
    """The outermost submodules that match by class name or by path."""
    if not patterns:
        raise ConfigError(
            "strategy: fsdp needs distributed.blocks: the class names or paths of what to shard, "
            "such as [Block] or ['layers.*']."
        )
    return list(blocks.find(model, patterns, "distributed.blocks").values())


def shard(model: nn.Module, options: DistributedConfig, *others: Any) -> "Sharded":
    """Sharding cannot be undone, so a model keeps its sharding for later fits."""
    if "_treadle_fsdp" not in vars(model):
        vars(model)["_treadle_fsdp"] = Sharded(model, options, *others)
    sharded: Sharded = vars(model)["_treadle_fsdp"]
    if sharded.layout != _layout(options):
        raise ConfigError(
            f"this model is sharded already, with {sharded.layout}. Build it again for another."
        )
    sharded.options = options
    return sharded


def _layout(options: DistributedConfig) -> dict[str, Any]:
    return {
        name: getattr(options, name) for name in ("replicate", "tensor_parallel", "param_dtype")
    }


class _Root(nn.Module):
    """FSDP's root module.

    Its forward is the step, so the parameters outside the blocks are whole throughout.
    """

    def __init__(self, model: nn.Module, copies: list[nn.Module]) -> None:
        super().__init__()
        self.model, self.copies = model, nn.ModuleList(copies)

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()


class Sharded(AllReduce):
    """Complex and scalar parameters cannot be sharded. They stay whole, and are all-reduced."""

    name = "fsdp"

    def __init__(
        self,
        model: nn.Module,
        options: DistributedConfig,
        world: World,
        device: torch.device,
        wire: Any,
        parallelize: Callable[[Any], None],
        copies: Mapping[nn.Module, nn.Module],
    ) -> None:
        """`copies` are sharded like the model, or like that submodule of it which each maps to."""
        super().__init__(world, wire)
        self.options, self.layout = options, _layout(options)
        # FSDP takes the mean over the data-parallel ranks. What stays whole is summed over all.
        self.divisor, self.sum_divisor = world.data.size, world.size
        self._networks, self._device = [model, *copies], device
        self._blocks = find_blocks(model, options.blocks)
        for copy, twin in copies.items():
            paths = [path for path, module in twin.named_modules() if module in self._blocks]
            self._blocks += map(copy.get_submodule, paths)
        self._root: Any = _Root(model, list(copies))
        root, blocks = self._root, self._blocks
        before, users_hooks = dict(root.named_parameters()), forward_hooks(root.modules())
        timeout = Interval.parse(options.timeout).amount
        sizes = options.replicate, options.tensor_parallel
        data_mesh, tensor_mesh = make_meshes(world, device.type, *sizes, timeout)
        if tensor_mesh is not None:
            apply_plan(model, parallelize, tensor_mesh)
        #: A dummy must not meet the blocks' other hooks. FSDP's own hooks need a sharded model.
        self._other_hooks = forward_hooks(blocks)
        self._fully_shard(data_mesh, wire)
        after = dict(root.named_parameters())
        if set(after) != set(before):
            shared = listing(name.removeprefix("model.") for name in set(after) - set(before))
            raise ConfigError(
                f"a block shares {shared} with another part of the "
                "model, which FSDP cannot shard. Leave it out of distributed.blocks."
            )
        # The references are weak, so that the whole parameters are freed unless an optimiser still
        # holds them.
        self._replacements = WeakTensorKeyDictionary(
            {before[name]: after[name] for name in before if before[name] is not after[name]}
        )
        self._names = {id(param): name for name, param in after.items()}
        self._paths = {module: f"{path}." * bool(path) for path, module in root.named_modules()}
        inner = {module for block in blocks for module in block.modules()}
        self._outer = [module for module in self._paths if module not in inner]
        #: The names of the gathered parameters, by their ids.
        self._watched: dict[int, str] = {}
        self._used: set[str] = set()
        self._announcing = self._in_lockstep = self._is_whole = False
        self._dummies: list[Tensor] = []
        self._outputs: list[Tensor] = []
        for index, block in enumerate(blocks):
            announce = functools.partial(self._announce, index)
            block.register_forward_pre_hook(announce, prepend=True, with_kwargs=True)
            block.register_forward_hook(self._after_block, prepend=True)
        #: Whether a step is running; and the network whose call outside one has gathered the rest.
        self._is_in_step = self._has_run = False
        self._called: nn.Module | None = None
        self._generators = [module for module in self._outer if hasattr(type(module), "generate")]
        for network in self._networks:
            network.register_forward_pre_hook(self._before_call, prepend=True)
            network.register_forward_hook(self._after_call, always_call=True)
        self._own_hooks = forward_hooks(root.modules()) - users_hooks

    def _fully_shard(self, data_mesh: Any, wire: Any) -> None:
        narrow = torch.bfloat16 if self.options.param_dtype else None
        policy = MixedPrecisionPolicy(narrow, wire or (narrow and torch.float32))
        ignored = {p for p in self._root.parameters() if not p.is_floating_point() or not p.ndim}
        for param in ignored:
            if not param.is_meta:
                param.data = param.data.to(self._device)
        for module in [*self._blocks, self._root]:
            fully_shard(module, mesh=data_mesh, mp_policy=policy, ignored_params=ignored or None)
        # The ranks must reduce the same gradients, whichever they have.
        self._root.set_reduce_scatter_unused_params(True)
        if narrow:  # FSDP does it for each block, but sees no batch go into the root.
            for network in self._networks:
                network.register_forward_pre_hook(_inputs_to_bf16, prepend=True, with_kwargs=True)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_call(self, network: nn.Module, args: Any) -> None:
        """Gather the weights for a call outside a step, such as a hook's.

        All ranks must make that call.
        """
        if self._is_in_step or self._called is not None:
            return
        if not self._has_run:  # FSDP takes the first module that is called for its root.
            with torch.no_grad():
                self.idle()
        self._root.unshard()
        self._called = network

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_call(self, network: nn.Module, args: Any, output: Any) -> None:
        if network is self._called:
            self._called, self._outputs = None, []
            self._root.reshard()

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """Within this block the model is a plain one, with a copy of all of its weights."""
        places = [
            (module, key)
            for module in self._paths
            for key, param in module.named_parameters(recurse=False, remove_duplicate=False)
            if is_sharded(param)
        ]
        copies: dict[int, nn.Parameter] = {}
        with (
            Snapshot().attributes([*places, (self, "_is_whole")]),
            hiding_hooks(self._paths, self._own_hooks),
        ):
            self._is_whole = True
            for module, key in places:
                if id(param := getattr(module, key)) not in copies:
                    copies[id(param)] = nn.Parameter(whole(param).clone(), param.requires_grad)
                setattr(module, key, copies[id(param)])
            yield

    def current(self, param: Tensor) -> Tensor:
        """What the model now holds in place of a parameter that it had before sharding."""
        shard: Tensor = self._replacements.get(param, param)
        return shard

    def begin(self, phase: str, params: list[Tensor]) -> None:
        if self._is_whole:
            raise ConfigError("a sharded model cannot train within eval_weights. Leave it first.")
        self._used.clear()

    def _note_gradient(self, name: str, param: Tensor) -> None:
        if self._announcing:
            raise ConfigError(
                "train_step calls backward, whose gradients a sharded model cannot keep out of the "
                "update. Use torch.autograd.grad."
            )
        self._used.add(name)

    def passes(self, micro_batches: int) -> int:
        most, fewest = self.world.max([micro_batches, -micro_batches])
        self._in_lockstep = self.options.same_blocks and most == -fewest
        return int(most)

    def finish(self, params: list[Tensor], losses: Losses, scale: Any, tally: Tally) -> Totals:
        self._in_lockstep = False
        return super().finish(params, losses, scale, tally)

    def close(self) -> None:
        self._in_lockstep = False

    def wrap(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return functools.partial(self._forward, step)

    def idle(self) -> None:
        """Take this rank's part in a forward pass for which it has no batch."""
        self._forward(lambda batch: None, None)

    def _stepping(self) -> Snapshot:
        undo = Snapshot().attributes([(self, "_is_in_step")])
        self._is_in_step = self._has_run = True
        # Told of FSDP, transformers' `generate` would wait for ranks that have no batch.
        for module in self._generators:
            undo.on_restore(mark_as_sharded, module, True)
            mark_as_sharded(module, False)
        return undo

    def _forward(self, step: Callable[[Any], Any], batch: Any) -> Any:
        if self._is_whole:
            return step(batch)
        output = None
        failures: list[Exception] = []

        def run() -> Tensor:
            nonlocal output
            self._dummies, self._outputs, self._announcing = [], [], True
            try:
                try:
                    output = _as_plain(step(batch))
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

        with self._stepping():
            self._anchor = self._root(run)
        if not torch.is_grad_enabled():
            self._root.reshard()
        if failures:
            raise failures[0]
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _announce(self, index: int, block: nn.Module, args: Any, kwargs: Any) -> None:
        # Nothing is announced in a dummy pass, nor when checkpointing recomputes.
        if self._announcing:
            tracked = any(isinstance(x, Tensor) and x.requires_grad for x in leaves((args, kwargs)))
            self._wait_for(index, tracked)

    def _wait_for(self, index: int, tracked: bool) -> None:
        """Pass dummies through the blocks that other ranks want first."""
        if self._in_lockstep:
            return
        wish = index * 4 + torch.is_grad_enabled() * 2 + (tracked and torch.is_grad_enabled())
        while (first := -int(self.world.max([-wish])[0])) != wish and first < 4 * len(self._blocks):
            self._pass_dummy(self._blocks[first // 4], bool(first & 2), bool(first & 1))

    def _pass_dummy(self, block: nn.Module, with_grad: bool, tracked: bool) -> None:
        # A frozen block has no backward of its own on the other ranks, so it must have none here.
        trains = with_grad and any(param.requires_grad for param in block.parameters())

        def forward(x: Tensor) -> Tensor:
            return x + torch.zeros_like(x, requires_grad=trains)

        undo = Snapshot().entry(vars(block), "forward")
        block.forward, self._announcing = forward, False
        try:
            with torch.set_grad_enabled(with_grad), hiding_hooks([block], self._other_hooks):
                dummy = block(torch.zeros((), device=self._device, requires_grad=tracked) * 1)
        finally:
            self._announcing = True
            undo.restore()
        if dummy.requires_grad:
            self._dummies.append(dummy)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_block(self, block: nn.Module, args: Any, output: Any) -> None:
        params = self._watch(list(block.modules()))
        for tensor in leaves(output):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(lambda _: self._fill_gradients(params))
                self._outputs.append(tensor)

    def _watch(self, modules: list[nn.Module]) -> list[Tensor]:
        """The gathered parameters of these modules, each set to report when it is used."""
        gathered: list[Tensor] = []
        for module in modules:
            for key, param in module.named_parameters(recurse=False):
                if param.requires_grad and id(param) not in self._names:
                    gathered.append(param)
                    if id(param) not in self._watched:
                        name = self._watched[id(param)] = self._paths[module] + key
                        param.register_post_accumulate_grad_hook(
                            functools.partial(self._note_gradient, name)
                        )
        return gathered

    def _fill_gradients(self, params: list[Tensor]) -> None:
        """FSDP accumulates in the dtype that it reduces in, and cannot reduce a mix of dtypes."""
        if not self._reduces and (self._wire_dtype or self.options.param_dtype):
            for param in params:
                if param.grad is None:
                    param.grad = torch.zeros_like(param)

    def backward(self, loss: Tensor | None, coefficient: Any, last: bool) -> None:
        self._reduces = last or self.options.reduce_each_batch
        self._root.set_requires_gradient_sync(self._reduces)
        self._fill_gradients(self._outer_params)
        roots = [self._anchor, *self._dummies]
        seeds = [torch.zeros_like(root) for root in roots]
        # Blocks owe their backward even if this rank's loss leaves them out, as another's may not.
        needed = _nodes_behind([] if loss is None else [loss])
        left_out = [output for output in self._outputs if output.grad_fn not in needed]
        roots += left_out
        seeds += [torch.zeros_like(output) for output in left_out]
        idle = [getattr(node, "variable", None) for node in _nodes_behind(left_out) - needed]
        unused = {self._watched.get(id(param)) for param in idle} - self._used
        if loss is not None:
            roots.append(loss)
            seeds.append(torch.ones_like(loss).mul_(coefficient * self.divisor))
        self._dummies, self._outputs = [], []
        with self._stepping():  # Activation checkpointing may call the model again.
            if self.own_backward:
                terms = [(root * seed).sum().real for root, seed in zip(roots, seeds, strict=True)]
                self.own_backward(sum(terms[1:], terms[0]))
            else:
                torch.autograd.backward(roots, seeds)
        self._used -= unused

    def used(self, params: list[Tensor]) -> list[bool]:
        return [
            self._names[id(p)] in self._used if is_sharded(p) else p.grad is not None
            for p in params
        ]

    def all_reduce(self, params: list[Tensor], packed: Tensor) -> Tensor:
        return super().all_reduce([param for param in params if not is_sharded(param)], packed)

    def norm(self, params: list[Tensor]) -> float:
        (shards,) = self.world.sum([float(squared_shards(params, self.world))])
        return math.hypot(super().norm(params), math.sqrt(shards))


def _nodes_behind(tensors: list[Tensor]) -> set[Any]:
    """The nodes that a backward from these tensors would run."""
    nodes: set[Any] = set()
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return nodes


def _inputs_to_bf16(model: nn.Module, args: Any, kwargs: Any) -> Any:
    def cast(x: Any) -> Any:
        return x.bfloat16() if isinstance(x, Tensor) and x.is_floating_point() else x

    return map_leaves(cast, (args, kwargs))


def _as_plain(output: Any) -> Any:
    """A tensor-parallel model may give a DTensor, and so may a loss of one."""
    if isinstance(output, dict):
        for key in [key for key in output if is_sharded(output[key])]:
            output[key] = output[key].full_tensor()
    return output.full_tensor() if is_sharded(output) else output


@functools.cache
def make_meshes(
    world: World, device_type: str, replicate: int, tensor_parallel: int, timeout_seconds: float
) -> tuple[DeviceMesh, DeviceMesh | None]:
    """The one for FSDP, and the tensor-parallel one, whose ranks are neighbours."""
    shard = world.size // (replicate * tensor_parallel)
    sizes = {"replicate": replicate, "shard": shard, "tp": tensor_parallel}
    sizes = {name: size for name, size in sizes.items() if size > 1 or name == "shard"}
    mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for group in mesh.get_all_groups() if mesh.ndim > 1 else ():
        group.set_timeout(datetime.timedelta(seconds=timeout_seconds))
    data = mesh[tuple(name for name in sizes if name != "tp")]
    return data, mesh["tp"] if "tp" in sizes else None


def apply_plan(model: nn.Module, parallelize: Callable[[Any], None], mesh: DeviceMesh) -> None:
    """Torch makes new parameters, one for each module. Ties and frozen flags are put back."""
    before = dict(model.named_parameters(remove_duplicate=False))
    parallelize(mesh)
    after = dict(model.named_parameters(remove_duplicate=False))
    if not any(map(is_sharded, after.values())):
        raise ConfigError(
            "parallelize has split no parameter, so all ranks of a group would do the same work. "
            "Check the names in its plan against the model's."
        )
    first_names: dict[int, str] = {}
    for name in [name for name in before if name in after]:
        first = first_names.setdefault(id(before[name]), name)
        if getattr(after[name], "placements", None) != getattr(after[first], "placements", None):
            raise ConfigError(
                f"{listing([first, name])} are tied, but parallelize has split them differently. "
                "An embedding and its head need RowwiseParallel and ColwiseParallel, or neither."
            )
        path, _, key = name.rpartition(".")
        setattr(model.get_submodule(path), key, after[first])
        after[first].requires_grad_(before[name].requires_grad)


class AsWhole(TorchFunctionMode):
    """Gives each of torch's calls its sharded arguments whole.

    All ranks must run the same code under it.
    """

    def __init__(self) -> None:
        super().__init__()
        #: The shards that each whole tensor's storage stands for, while any view of it lives.
        self._open: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        attribute = getattr(getattr(func, "__self__", None), "__name__", None)
        if (func.__name__, attribute) == ("__set__", "data") and is_sharded(args[0]):
            func = Tensor.copy_
        if func.__name__ in _PASSED_ON and attribute not in ("T", "mT", "real", "imag"):
            return func(*args, **kwargs)
        args, kwargs = map_leaves(self._whole, (args, kwargs))
        result = func(*args, **kwargs)
        for leaf in leaves((args, kwargs)):
            if type(leaf) is Tensor and leaf.layout == torch.strided:
                self._write_back(leaf.untyped_storage())
        return result

    def _whole(self, leaf: Any) -> Any:
        if not is_sharded(leaf):
            return leaf
        for storage, shards in self._open.items():
            if local(shards).untyped_storage() is local(leaf).untyped_storage():
                return _view(storage, leaf)
        gathered = whole(leaf).clone(memory_format=torch.contiguous_format)
        self._open[gathered.untyped_storage()] = leaf
        return gathered

    def _write_back(self, storage: Any) -> None:
        if (shards := self._open.get(storage)) is not None:
            local(shards).detach().copy_(local(share_of(_view(storage, shards), shards)))


def _view(storage: Any, like: Tensor) -> Tensor:
    return torch.empty(0, dtype=like.dtype, device=like.device).set_(storage).view(like.shape)
