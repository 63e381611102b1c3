"""How one batch is run: on which device, in which precision, under which strategy."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from treadle.compute.modules import Modules
from treadle.config import TrainConfig
from treadle.data.transfer import Transfer
from treadle.distributed.strategies import DDP, AllReduce, Strategy
from treadle.distributed.world import World
from treadle.errors import ConfigError

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NOTHING = contextlib.nullcontext()


def unmarked(part: str) -> None:
    """`Runtime.mark` while nobody listens."""


class Runtime:
    """Places the modules on the device, and holds what training and evaluation share."""

    def __init__(
        self,
        config: TrainConfig,
        device: torch.device,
        world: World,
        roots: Mapping[str, nn.Module],
    ) -> None:
        self.config, self.device, self.world = config, device, world
        if config.strategy in ("ddp", "fsdp") and config.on_oom != "raise":
            raise ConfigError(
                f"strategy: {config.strategy} cannot recover from running out of memory, so it "
                f"cannot have on_oom: {config.on_oom}. Use strategy: allreduce, or on_oom: raise."
            )
        if config.distributed.gradient_dtype and config.strategy == "ddp":
            raise ConfigError("distributed.gradient_dtype needs strategy: allreduce or fsdp.")
        if config.distributed.blocks and config.strategy != "fsdp":
            raise ConfigError("distributed.blocks names what to shard: set strategy: fsdp too.")
        # A model to be sharded may not fit the device whole: FSDP moves it block by block.
        shards = config.strategy == "fsdp" and world.size > 1
        staying = set(roots["model"].modules()) if shards else set()
        for root in roots.values():
            self._place(root, stays=root in staying)
        roots = self._shared(roots)
        self.modules = Modules(roots)
        self.modules.adopt_main_rank(world)
        self.transfer = Transfer(device, config.channels_last)
        self.strategy = Strategy(world)
        self._wire_dtype = _DTYPES.get(config.distributed.gradient_dtype or "")
        # Autocast does not know the meta device.
        self._autocast_dtype = None if device.type == "meta" else _DTYPES.get(config.precision)
        #: Whether some phase differentiates twice. Validation may then do the same.
        self.double_backward = False
        #: Told which part of a step begins, or "" at its end. The profiler and benchmark listen.
        self.mark: Callable[[str], object] = unmarked
        if config.strategy == "fsdp":
            self._shard(roots)

    def adopt(self, roots: Mapping[str, nn.Module]) -> None:
        """Take in those modules that have been made since."""
        known = set(self.modules.submodules.values())
        for root in roots.values():
            if root not in known:
                self._place(root, stays=False)
        roots = self._shared(roots)
        new = {name: root for name, root in roots.items() if root not in known}
        Modules(new).adopt_main_rank(self.world)
        self.modules.index(roots)

    def _shared(self, roots: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
        """Without the private modules that only some ranks have, such as rank 0's scorer."""
        everywhere = set.intersection(*self.world.gather(set(roots)))
        return {n: root for n, root in roots.items() if n in everywhere or not n.startswith("_")}

    def _place(self, root: nn.Module, stays: bool) -> None:
        if lazy := [n for n, p in root.named_parameters() if nn.parameter.is_lazy(p)]:
            raise ConfigError(f"'{lazy[0]}' is lazy. Run one batch through the model first.")
        if self.config.distributed.sync_batchnorm and self.world.size > 1:
            if self.device.type != "cuda":
                raise ConfigError("distributed.sync_batchnorm needs CUDA. Turn it off on the CPU.")
            nn.SyncBatchNorm.convert_sync_batchnorm(root)
        if not stays:
            root.to(self.device)
        if self.config.channels_last:
            for param in root.parameters():
                if param.ndim == 4 and not param.is_complex():
                    param.data = param.data.to(memory_format=torch.channels_last)

    def _shard(self, roots: Mapping[str, nn.Module]) -> None:
        if torch.__version__ < "2.13":
            raise ConfigError(f"strategy: fsdp needs torch 2.13 or later, not {torch.__version__}.")
        from treadle.distributed import fsdp  # Slow to import.

        options = self.config.distributed
        blocks = fsdp.find_blocks(roots["model"], options.blocks)
        if self.world.size > 1:
            sharded = fsdp.shard(roots["model"], blocks, self.world, self.device, self._wire_dtype)
            sharded.reduce_each_batch = options.reduce_each_batch
            self.strategy, self.modules = sharded, Modules(roots)

    def choose_strategy(self, needs_allreduce: bool) -> None:
        config = self.config
        if self.world.size == 1 or config.strategy == "fsdp":
            return
        simple = not needs_allreduce and config.on_oom == "raise" and self._wire_dtype is None
        # An older DDP fails on complex gradients, and all-reduce gives the same result.
        able = torch.__version__ >= "2.13" or not any(
            map(torch.is_complex, self.modules.parameters.values())
        )
        if able and (config.strategy == "ddp" or (config.strategy == "auto" and simple)):
            self.strategy = DDP(self.world)
        else:
            self.strategy = AllReduce(self.world, self._wire_dtype)

    def wrap(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`step` under the strategy and the precision. In the plain case that is `step` itself."""
        step = self.strategy.wrap(step)
        if self._autocast_dtype is None:
            return step

        def under_autocast(batch: Any) -> Any:
            # The cache would hand casts made under no_grad to a later forward, with no graph.
            with torch.autocast(self.device.type, self._autocast_dtype, cache_enabled=False):
                return step(batch)

        return under_autocast

    def run(self, step: Callable[[Any], Any], batch: Any) -> Any:
        return self.wrap(step)(self.transfer(batch))

    @contextlib.contextmanager
    def compiled(self, model: nn.Module) -> Iterator[None]:
        """Under `compile`, compile in place, so that the model and its keys stay the user's."""
        parts = (
            list(model.children()) if isinstance(model, nn.ModuleDict | nn.ModuleList) else [model]
        )
        parts = [part for part in parts if self.config.compile and not part._compiled_call_impl]
        for part in parts:
            part._compiled_call_impl = _compile(part)
        try:
            yield
        finally:
            for part in parts:
                part._compiled_call_impl = None

    def eager(self, wanted: bool) -> AbstractContextManager[Any]:
        """Compiled code cannot be differentiated twice."""
        stance: Any = torch.compiler.set_stance
        return stance("force_eager") if wanted and self.config.compile else _NOTHING


def _compile(module: nn.Module) -> Callable[..., Any]:
    """`module.compile()` silently skips torch's own classes, such as Sequential. This does not."""

    def call(*arguments: Any, **options: Any) -> Any:
        return module._call_impl(*arguments, **options)

    return torch.compile(call)
