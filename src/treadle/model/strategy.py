"""Where and how the model runs: its device, sharding, precision, compiling and reduction."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from treadle.config import TrainConfig
from treadle.data.transfer import Transfer
from treadle.distributed.ddp import DDP
from treadle.distributed.reducers import AllReduce, Reducer
from treadle.distributed.world import World
from treadle.errors import ConfigError
from treadle.model import copies, precision
from treadle.model.modules import Modules
from treadle.system import backends, devices, torch_private
from treadle.system.snapshot import Snapshot

log = logging.getLogger(__name__)
Step = Callable[[Any], Any]


class Strategy:
    """Puts the modules on the device or shards them, with rank 0's weights on every rank.

    `fill` gives modules on the meta device their values, which must wait until they are sharded.
    """

    def __init__(
        self,
        config: TrainConfig,
        device: torch.device,
        world: World,
        roots: Mapping[str, nn.Module],
        parallelize: Callable[[Any], None] | None = None,
        fill: Callable[[], None] | None = None,
    ) -> None:
        _check_options(config)
        self.config, self.device, self.world = config, device, world
        self._model = roots["model"]
        self._wire_dtype = precision.DTYPES.get(config.distributed.gradient_dtype or "")
        #: Whether the device's work is queued, so that the host can go on meanwhile.
        self.queues = backends.is_accelerator(device)
        #: Moves a batch to the device.
        self.place = Transfer(device, config.channels_last, config.keep_on_cpu)
        #: The run's `graph_recording.Recorder`, if it records its steps.
        self.records: Any = None
        #: The modules that stay on the CPU.
        self.kept = devices.kept_modules(roots, config.keep_on_cpu)
        trains_there = any(p.requires_grad for module in self.kept for p in module.parameters())
        if (
            self.queues
            and world.size > 1
            and (trains_there or (config.strategy == "fsdp" and self.kept))
        ):
            raise ConfigError(
                "on several ranks, keep_on_cpu takes only frozen modules, and none under fsdp."
            )

        # A model to be sharded may not fit the device whole: FSDP moves it block by block.
        shards = config.strategy == "fsdp" and world.size > 1
        twins = _twins(roots) if shards and config.distributed.tensor_parallel == 1 else {}
        staying = {*self._model.modules(), *twins} if shards else set()
        for root in roots.values():
            self._prepare(root, move=copies.unwrapped(root) not in staying)
        roots = self._on_all_ranks(roots)
        self.modules = Modules(roots)
        self.modules.adopt_main_rank(world)
        #: The model's `fsdp.Sharded`, if it is sharded.
        self.sharded: Any = None
        if config.strategy == "fsdp":
            self.sharded = self._shard(parallelize, twins)
            self.modules.index(roots)
        if fill:
            fill()
            self.modules.index(roots)
            self.modules.adopt_main_rank(world)
        # A compiler finds repeated casts itself, and FSDP frees a block's weights after each call.
        may_cache = not (config.compile or self.sharded)
        #: Calling this gives the context for a forward pass.
        self.autocast = precision.autocast(device, config.precision, may_cache)

    def adopt(self, roots: Mapping[str, nn.Module]) -> None:
        """Take in those modules that have been made since."""
        known = set(self.modules.submodules.values())
        for root in roots.values():
            if root not in known:
                self._prepare(root, move=True)
        roots = self._on_all_ranks(roots)
        new = {name: root for name, root in roots.items() if root not in known}
        Modules(new).adopt_main_rank(self.world)
        self.modules.index(roots)

    def _on_all_ranks(self, roots: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
        """Leave out the private modules that only some ranks have, such as rank 0's scorer."""
        everywhere = set.intersection(*self.world.gather(set(roots)))
        return {n: root for n, root in roots.items() if n in everywhere or not n.startswith("_")}

    def _prepare(self, root: nn.Module, move: bool) -> None:
        if lazy := [n for n, p in root.named_parameters() if nn.parameter.is_lazy(p)]:
            raise ConfigError(f"'{lazy[0]}' is lazy. Run one batch through the model first.")
        if self.config.distributed.sync_batchnorm and self.world.size > 1:
            if not self.queues:
                raise ConfigError(
                    "distributed.sync_batchnorm needs CUDA or the like. Turn it off on the CPU."
                )
            nn.SyncBatchNorm.convert_sync_batchnorm(root)
        if move:
            devices.move(root, self.device, self.kept)
        if self.config.channels_last:
            for param in root.parameters():
                if param.ndim == 4 and not param.is_complex():
                    param.data = param.data.to(memory_format=torch.channels_last)

    def _shard(self, parallelize: Any, twins: dict[nn.Module, nn.Module]) -> Any:
        if not backends.torch_is_at_least(2, 13):
            if self.world.size == 1:
                return None
            raise ConfigError(f"strategy: fsdp needs torch 2.13 or later, not {torch.__version__}.")
        from treadle.distributed import fsdp  # Slow to import.

        options = self.config.distributed
        fsdp.find_blocks(self._model, options.blocks)  # A single process reports a wrong name too.
        if self.world.size == 1:
            return None
        return fsdp.shard(
            self._model, options, self.world, self.device, self._wire_dtype, parallelize, twins
        )

    def make_reducer(self, suits_ddp: bool, optimizers: list[Any]) -> Reducer:
        """`suits_ddp` says that a step is one dense backward over the model."""
        config = self.config
        if self.world.size == 1 or self.sharded:
            return self.sharded or Reducer(self.world)
        if any(isinstance(optimizer, torch.optim.SparseAdam) for optimizer in optimizers):
            from treadle.distributed.reducers import SparseAllReduce

            return SparseAllReduce(self.world, self._wire_dtype, optimizers)
        simple = suits_ddp and config.on_oom == "raise" and self._wire_dtype is None
        wanted = config.strategy == "ddp" or (config.strategy == "auto" and simple)
        # An older DDP fails on complex gradients, and all-reduce gives the same result.
        has_complex = any(map(torch.is_complex, self.modules.parameters.values()))
        wanted &= not has_complex or backends.torch_is_at_least(2, 13)
        # SyncBatchNorm communicates in backward too. A parameter that only some ranks use would
        # put DDP's buckets before that on some ranks, and after it on others.
        # A compiled or recorded step gives all its gradients at once, and past DDP's hooks.
        if wanted and self.records and self.world.is_main:
            log.warning("cuda_graph: the ranks sum their gradients after backward, not during it.")
        wanted &= not self.records
        if wanted and not self.modules.synced_norms and config.compile != "step":
            return DDP(self.world, self.modules.parameters)
        return AllReduce(self.world, self._wire_dtype)

    def wrap(self, step: Step) -> Step:
        """`step`, with a sharded model's parameters gathered while it runs."""
        return self.sharded.wrap(step) if self.sharded else step

    def idle(self) -> None:
        """A rank without a batch still has to lend its shards to the others' forward pass."""
        if self.sharded:
            self.sharded.idle()

    def compile(self) -> Snapshot:
        """Compile in place, so the model and its keys stay the user's. The snapshot undoes it."""
        undo = Snapshot()
        if self.config.compile:
            undo.on_restore((stack := contextlib.ExitStack()).close)
            stack.enter_context(torch_private.guarding_hooks())
        if self.config.compile == "step":  # The updaters compile it, when they first run.
            stack.enter_context(torch_private.tracing_steps())
        elif self.config.compile:
            is_container = isinstance(self._model, nn.ModuleDict | nn.ModuleList)
            for network in self._model.children() if is_container else [self._model]:
                # One graph would give all its gradients at once, when backward is over.
                blocks = repeated_blocks(network) if self.world.size > 1 else []
                for part in blocks or [network]:
                    undo.on_restore(torch_private.compile_in_place(part))
        return undo

    def is_compiled(self) -> bool:
        """Whether any module is compiled, either by the config or by the user."""
        modules = self.modules.submodules.values()
        return bool(self.config.compile) or any(map(torch_private.is_compiled, modules))

    def eager(self, wanted: bool) -> AbstractContextManager[Any]:
        """Compiled code cannot be differentiated twice."""
        stance: Any = torch.compiler.set_stance
        wanted &= self.config.compile is True
        return stance("force_eager") if wanted else contextlib.nullcontext()


def _twins(roots: Mapping[str, nn.Module]) -> dict[nn.Module, nn.Module]:
    """The frozen copies of the model or of a part of it, each with what it is a copy of."""
    model, twins = roots["model"], dict[nn.Module, nn.Module]()
    inner = set(model.modules())
    for root in roots.values():
        copy = copies.unwrapped(root)
        if root not in inner and not any(param.requires_grad for param in root.parameters()):
            chosen = [model] if copy is root else model.modules()
            alike = (x for x in chosen if type(x) is type(copy) and copies.is_built_alike(x, copy))
            if (twin := next(alike, None)) is not None:
                twins[copy] = twin
    return twins


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost members of lists that hold several of one class with layers of its own."""
    children = list(module.children())
    blocks = [child for child in children if _has_layers(child)]
    kinds = Counter(map(type, blocks))
    outermost = []
    for child in children:
        is_listed = isinstance(module, nn.ModuleList | nn.Sequential) and child in blocks
        if (
            is_listed
            and kinds[type(child)] > 1
            and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        ):
            outermost.append(child)
        else:
            outermost += repeated_blocks(child)
    return outermost


def _has_layers(module: nn.Module) -> bool:
    return any("." in name for name, _ in module.named_parameters())


def _check_options(config: TrainConfig) -> None:
    if config.strategy in ("ddp", "fsdp") and config.on_oom != "raise":
        raise ConfigError(
            f"strategy: {config.strategy} cannot recover from running out of memory, so it "
            f"cannot have on_oom: {config.on_oom}. Use strategy: allreduce, or on_oom: raise."
        )
    if config.distributed.gradient_dtype and config.strategy == "ddp":
        raise ConfigError("distributed.gradient_dtype needs strategy: allreduce or fsdp.")
    if config.distributed.blocks and config.strategy != "fsdp":
        raise ConfigError("distributed.blocks names what to shard: set strategy: fsdp too.")
    for name in ("replicate", "tensor_parallel", "param_dtype"):
        if getattr(config.distributed, name) not in (1, None) and config.strategy != "fsdp":
            raise ConfigError(f"distributed.{name} is for a sharded model: set strategy: fsdp too.")
