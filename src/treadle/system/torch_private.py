"""The private names of torch that Treadle uses, mostly for speed.

Every supported version of torch has them, unless a function here says otherwise.
"""

import contextlib
import functools
import importlib
import itertools
import re
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.utils._python_dispatch import TorchDispatchMode

_OPTIMIZER_MODULE: Any = importlib.import_module("torch.optim.optimizer")
DispatchMode = TorchDispatchMode
_COMPILED = itertools.count()
_WHOLE = {Tensor, nn.Parameter}
_BOOKS = re.compile("_.*(state_dict_.*hooks|hooks_with_kwargs|hooks_always_called|buffers_set)")
#: The dicts of the hooks that apply to every module.
GLOBAL_HOOKS = [
    x for name, x in vars(nn.modules.module).items() if re.match("_global.*hooks$", name)
]
_WRAPPER_CODE = optim.Optimizer.profile_hook_step(len).__code__
_SCHEDULERS_FILE = optim.lr_scheduler.__file__


# One kernel for many tensors


foreach_norm, foreach_add = torch._foreach_norm, torch._foreach_add_
flatten_tensors: Any = torch._utils._flatten_dense_tensors


def norms(tensors: Sequence[Tensor], order: float = 2) -> list[Tensor]:
    return list(torch._foreach_norm(list(tensors), order)) if tensors else []


def each(operation: str, tensors: Sequence[Tensor], *arguments: Any) -> None:
    """An in-place operation, such as `mul_`, on every tensor. A list has an argument for each."""
    if tensors:
        getattr(torch, f"_foreach_{operation}")(tensors, *arguments)


def each_by_dtype(operation: str, targets: list[Tensor], sources: list[Tensor], *rest: Any) -> None:
    """A list of mixed dtypes would take a kernel for each tensor."""
    groups: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        own_targets, own_sources = groups.setdefault(target.dtype, ([], []))
        own_targets.append(target)
        own_sources.append(source)
    for group in groups.values():
        each(operation, *group, *rest)


def version(tensor: Tensor) -> tuple[int, int] | None:
    """Changes with each write, and for another tensor. An inference tensor has none."""
    return None if tensor.is_inference() else (id(tensor), tensor._version)


def addresses(tensors: Iterable[Any]) -> list[tuple[Any, ...]]:
    """What a recorded kernel takes for granted of each tensor, whatever its values."""
    return [
        (
            x.data_ptr(),
            x.requires_grad,
            *(x._backward_hooks or ()),
            *(x._post_accumulate_grad_hooks or ()),
        )
        for x in tensors
    ]


def arguments_of(operator: Any) -> dict[str, bool]:
    """The names of an aten operator's arguments, each with whether it writes to that."""
    arguments = operator._schema.arguments if hasattr(operator, "_schema") else ()
    return {
        argument.name: bool(argument.alias_info and argument.alias_info.is_write)
        for argument in arguments
    }


# Sharded tensors, told by attribute because importing DTensor takes half a second


def is_sharded(tensor: object) -> bool:
    return type(tensor) not in _WHOLE and hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    """The part of a tensor that this rank holds, sharing its memory."""
    return tensor._local_tensor if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


# Optimisers


#: Autograd's engine. It takes the outputs, their gradients, `retain_graph`, `create_graph`, the
#: inputs, `allow_unreachable` and `accumulate_grad`.
run_backward: Any = torch.autograd.Variable._execution_engine.run_backward
is_profiling = torch._C._autograd._profiler_enabled
is_within_transform = torch._C._are_functorch_transforms_active


def step_hooks(optimizer: Any) -> list[Any]:
    """The live dicts of the hooks on its step, of which the first has its own pre-hooks.

    An optimiser that is not built on torch's class counts as having hooks.
    """
    names = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
    everyones = [
        getattr(_OPTIMIZER_MODULE, f"_global_optimizer_{x}_hooks") for x in ("pre", "post")
    ]
    return [*(getattr(optimizer, name, True) for name in names), *everyones]


def bare_step(optimizer: Any) -> Callable[[], Any]:
    """An optimiser's `step`, without torch's wrappers for schedulers, hooks and profiling.

    For a small model, the Python around the update costs more than the update.
    """
    step = optimizer.step
    if getattr(getattr(step, "__code__", None), "co_filename", None) == _SCHEDULERS_FILE:
        step = step.__wrapped__.__get__(optimizer)
        count_as_stepped(optimizer)  # That is all that the scheduler's wrapper does.
    if getattr(step, "__code__", None) is _WRAPPER_CODE:
        return functools.partial(step.__wrapped__, step.__self__)
    return optimizer.step  # type: ignore[no-any-return]


#: Adam's fused kernel, by whether the weight decay is decoupled.
FUSED_ADAM_KERNELS: dict[bool, Any] = {False: torch._fused_adam_, True: torch._fused_adamw_}


def has_gradient_hooks(params: Sequence[Any]) -> bool:
    return any([p._backward_hooks or p._post_accumulate_grad_hooks for p in params])


def count_as_stepped(optimizer: Any) -> None:
    """Keep a scheduler from warning that the optimiser has not been stepped before it."""
    optimizer._opt_called = True


# Modules


def buffer_names(module: Any) -> list[str]:
    """A module's own buffers that belong in its state dict, also those that are still None."""
    transient = getattr(module, "_non_persistent_buffers_set", ())  # TorchScript has none.
    return [name for name, _ in module._buffers.items() if name not in transient]


def own_parameters(module: Any) -> Iterable[tuple[str, Any]]:
    """A module's own parameters, of which some may be None.

    The public `named_parameters` takes ten times as long.
    """
    return module._parameters.items()  # type: ignore[no-any-return]


def own_buffers(module: Any) -> Iterable[tuple[str, Any]]:
    return module._buffers.items()  # type: ignore[no-any-return]


def buffers_at(places: Iterable[tuple[Any, str]]) -> list[Any]:
    """What each module holds under each name. `getattr` takes ten times as long for a buffer."""
    return [
        module._buffers[name] if name in module._buffers else getattr(module, name, None)
        for module, name in places
    ]


def transient_buffers(attributes: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The buffers that a state dict leaves out, from the `vars` of their module."""
    names = attributes.get("_non_persistent_buffers_set", ())
    return [(name, attributes["_buffers"].get(name)) for name in names]


@contextlib.contextmanager
def without_children(root: nn.Module, hidden: Collection[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in list(root.modules()) if hidden else ():
            for name in [name for name, child in module._modules.items() if child in hidden]:
                stack.callback(module._modules.__setitem__, name, module._modules[name])
                module._modules[name] = None
        yield


def forward_pre_hooks(module: Any) -> list[Any]:
    return list(getattr(module, "_forward_pre_hooks", {}).values())


def read_by_forward(module: nn.Module) -> dict[str, Any]:
    """The attributes that a module's forward may read.

    This leaves out its books on saving, and weights that torch's hooks compute anew.
    """
    sources = getattr(module, "_parameters", ()) if forward_pre_hooks(module) else ()
    return {
        name: value
        for name, value in vars(module).items()
        if not (_BOOKS.fullmatch(name) or f"{name}_orig" in sources or f"{name}_g" in sources)
    }


_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


def forward_hooks(modules: Iterable[Any]) -> set[int]:
    """The ids of their hooks."""
    return {key for module in modules for name in _HOOKS for key in getattr(module, name, ())}


@contextlib.contextmanager
def hiding_hooks(modules: Iterable[Any], hidden: set[int]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module, name in itertools.product(modules, _HOOKS):
            if hidden & (hooks := getattr(module, name, {})).keys():
                stack.callback(setattr, module, name, hooks)
                shown = type(hooks)((k, hook) for k, hook in hooks.items() if k not in hidden)
                setattr(module, name, shown)
        yield


def compile_in_place(module: Any, compiler: Any = None) -> Callable[[], None]:
    """Compile calls of a module, unless they are compiled already. Returns the way back.

    The public `module.compile()` is for good, and skips torch's own classes, such as Sequential.
    """

    def call(*arguments: Any, **options: Any) -> Any:
        return module._call_impl(*arguments, **options)

    before = module._compiled_call_impl
    module._compiled_call_impl = before or (compiler or torch.compile)(with_own_code(call))
    return functools.partial(setattr, module, "_compiled_call_impl", before)


def is_compiled(module: Any) -> bool:
    return getattr(module, "_compiled_call_impl", None) is not None or "_orig_mod" in dict(
        module.named_children()
    )


def without_compiled_wrapper(module: Any) -> Any:
    """What `torch.compile(module)` has wrapped, now compiled in place with the same options."""
    inner, compiler = getattr(module, "_orig_mod", None), getattr(module, "dynamo_ctx", None)
    if inner is None:
        return module
    compile_in_place(inner, compiler)
    return inner


@contextlib.contextmanager
def autocast_kernels(device_type: str, kernels: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Within this block, autocast runs these kernels for aten's operations of the same names,
    unless it has a rule for them.
    """
    built_in = device_type in ("cuda", "xpu", "mps", "mtia", "hpu", "xla")
    key = "Autocast" + (device_type.upper() if built_in else "PrivateUse1")
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in kernels.items():
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key):
            library.impl(name, kernel, key)
    try:
        yield
    finally:
        library._destroy()


# The compiler


def with_own_code(function: Any) -> Any:
    """Dynamo keeps its graphs, its limit on them and its guesses at shapes by the code's name."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_COMPILED)}")
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)


def guarding_hooks() -> Any:
    """A context in which compiled code notices a hook that is added to a module later."""
    return importlib.import_module("torch._dynamo").config.patch(skip_nnmodule_hook_guards=False)


@contextlib.contextmanager
def tracing_steps() -> Iterator[None]:
    """Let a graph call `autograd.grad`, and take the run's counters as variables."""
    config = importlib.import_module("torch._dynamo").config
    if not hasattr(config, "trace_autograd_ops"):
        yield
        return
    compiler: Any = torch.compiler.config
    sources = compiler.dynamic_sources + r",.*\.state\.(step|epoch|epoch_step|samples)$"
    with config.patch(trace_autograd_ops=True), compiler.patch(dynamic_sources=sources.strip(",")):
        yield


def inductor(graph: Any, inputs: list[Any], options: dict[str, Any]) -> Any:
    compile_fx = importlib.import_module("torch._inductor.compile_fx").compile_fx
    return compile_fx(graph, inputs, config_patches=options)


def is_compiler_error(error: Exception) -> bool:
    return any(cls.__module__.startswith("torch._dynamo") for cls in type(error).__mro__)


def why_recompiled(function: Any) -> str | None:
    """What the latest guard to fail was watching."""
    with contextlib.suppress(AttributeError, LookupError):
        reason = torch._dynamo.utils.guard_failures[function.__code__][-1]
        return re.sub(r"^\S+: |\S*__self__\.|\s*#.*", "", reason.splitlines()[0])
    return None


# Data loaders


def iterates_as_usual(loader: Any) -> bool:
    """Whether a subclass of DataLoader leaves the making of batches to torch."""
    base = torch.utils.data.DataLoader
    names = ("__iter__", "_get_iterator")
    return all(getattr(type(loader), name, None) is getattr(base, name, None) for name in names)


def when_worker_starts(action: Callable[[], None]) -> None:
    """In a forked child, run `action` if the child becomes a worker, after torch has set its
    handlers.
    """
    handling: Any = torch.utils.data._utils.signal_handling
    torchs = handling._set_worker_signal_handlers
    handling._set_worker_signal_handlers = lambda: [call() for call in (torchs, action)]


def stop_workers(loader: Any, iterator: Any, at_once: bool) -> None:
    """Torch leaves this to the garbage collector, which a held traceback can delay for ever."""
    for worker in getattr(iterator, "_workers", ()) if at_once else ():
        # Torch would give each worker that is stuck five seconds.
        worker.join = functools.partial(_join_briefly, worker)
    if hasattr(iterator, "_shutdown_workers"):
        with contextlib.suppress(RuntimeError):  # A worker that died has been reported already.
            iterator._shutdown_workers()
    for worker in getattr(iterator, "_workers", ()):
        if worker.is_alive():
            with contextlib.suppress(RuntimeError):
                worker.kill()
                worker.join()
    if loader.persistent_workers:
        loader._iterator = None


def _join_briefly(process: Any, timeout: float | None = None) -> None:
    type(process).join(process, timeout and 0.1)


def mark_as_sharded(module: nn.Module, is_on: bool) -> None:
    vars(module)["_is_fsdp_managed_module"] = is_on


def default_store() -> Any:
    """The key-value store through which the ranks found each other."""
    return importlib.import_module("torch.distributed.distributed_c10d")._get_default_store()
