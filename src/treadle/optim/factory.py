"""Builds optimisers and schedulers from the config, with fused kernels where those exist."""

import fnmatch
import functools
import importlib
import inspect
import re
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer, lr_scheduler

from treadle.config import TrainConfig
from treadle.config.length import RunLength
from treadle.config.monitored import Monitored
from treadle.distributed.collectives import as_real
from treadle.errors import ConfigError, listing, suggest
from treadle.optim import reuse
from treadle.optim.groups import as_one, members_of, parameters_of
from treadle.optim.optimizer import Adam, AdamW
from treadle.system import backends
from treadle.system.tensors import is_gapless
from treadle.system.torch_private import is_sharded

Section = Mapping[str, Any]
# Arguments that default to the length of the run.
_LENGTHS = {lr_scheduler.OneCycleLR: "total_steps", lr_scheduler.CosineAnnealingLR: "T_max"}
_FUSED = (optim.Adam, optim.AdamW, optim.SGD)


def _find_class(name: Any, home: ModuleType, path: str) -> Any:
    if callable(name):
        return name
    module, _, short = str(name).strip().rpartition(".")
    try:
        home = importlib.import_module(module) if module else home
    except (ImportError, TypeError, ValueError) as error:
        raise ConfigError(f"cannot import '{name}' for '{path}.class': {error}.") from None
    classes = [key for key in dir(home) if isinstance(getattr(home, key, None), type)]
    for key in sorted(classes, key=lambda key: key != short):
        if key.lower() == short.lower():
            return getattr(home, key)
    raise ConfigError(f"unknown class '{name}' for '{path}.class'. {suggest(short, classes)}")


def _arguments(cls: Any, written: Section, path: str) -> dict[str, Any]:
    """`written` under the class's own spellings, with the kinds of value that it expects."""
    accepted = list(inspect.signature(cls).parameters.values())[1:]
    open_ended = any(p.kind is p.VAR_KEYWORD for p in accepted)
    by_lower = {p.name.lower(): p for p in accepted if p.kind is not p.VAR_KEYWORD}
    arguments = {}
    for key, value in written.items():
        if (known := by_lower.get(key.lower())) is None:
            if not open_ended:
                advice = suggest(key, [p.name for p in by_lower.values()])
                raise ConfigError(f"unknown option '{path}.{key}' for {cls.__name__}. {advice}")
            arguments[key] = value
            continue
        if value is None and not re.search("None|Optional", str(known.annotation)):
            # The argument keeps its default, since None is not among the values that it takes.
            continue
        if isinstance(value, str) and type(known.default) in (int, float, bool):
            raise ConfigError(f"bad value {value!r} for '{path}.{key}'. Expected a number.")
        if isinstance(value, list) and isinstance(known.default, tuple):
            value = tuple(float(item) if type(item) is int else item for item in value)
        arguments[known.name] = value
    return arguments


def read_optimizer(section: Section, path: str) -> tuple[Any, dict[str, Any]]:
    cls = _find_class(section["class"], torch.optim, path)
    if isinstance(cls, type) and not issubclass(cls, Optimizer):
        raise ConfigError(f"'{path}.class' must name an optimiser, but {cls.__name__} is not one.")
    written = {key: value for key, value in section.items() if key not in ("class", "groups")}
    return cls, _arguments(cls, written, path)


def read_scheduler(section: Section, path: str) -> tuple[Any, dict[str, Any]]:
    cls = _find_class(section["class"], lr_scheduler, path)
    reserved = ("class", "frequency", "monitor")
    written = {key: value for key, value in section.items() if key not in reserved}
    return cls, _arguments(cls, written, path)


def optimizer_for(
    config: TrainConfig,
    given: Any,
    model: nn.Module,
    besides: Mapping[str, nn.Module] | None = None,
) -> Any:
    """The one that the user passed, what the user's factory makes, or else the config's."""
    reuse.refuse_two(config, optimizer=given)
    if reuse.is_factory(given):
        return given(list(parameters_to_train(model, besides).values()))
    return given or build_optimizer(config.optimizer, model, besides=besides)


def parameters_to_train(
    model: nn.Module, besides: Mapping[str, nn.Module] | None = None
) -> dict[str, Tensor]:
    """`besides` are further modules, whose trainable parameters join the model's."""
    # Frozen ones too, so that they can be thawed later. Without a gradient they never move.
    params: dict[str, Tensor] = {
        n: p for n, p in model.named_parameters() if p.is_floating_point() or p.is_complex()
    }
    for prefix, module in (besides or {}).items():
        known = set(map(id, params.values()))
        named = module.named_parameters(prefix)
        params |= {n: p for n, p in named if p.requires_grad and id(p) not in known}
    if not params:
        raise ConfigError(f"{type(model).__name__} has no parameters to train.")
    return params


def build_optimizer(
    section: Section,
    model: nn.Module,
    path: str = "optimizer",
    besides: Mapping[str, nn.Module] | None = None,
) -> Optimizer:
    """A group with a `class` of its own gets an optimiser of its own, on the same loss."""
    cls, arguments = read_optimizer(section, path)
    params = parameters_to_train(model, besides)
    by_class: dict[Any, list[dict[str, Any]]] = {cls: []}
    for group in _groups(params, section.get("groups") or [], cls, f"{path}.groups"):
        by_class.setdefault(group.pop("class", cls), []).append(group)
    members = [
        _optimizer(kind, groups, dict(arguments) if kind is cls else {}, model, path)
        for kind, groups in by_class.items()
        if groups
    ]
    optimizer: Optimizer = as_one(members)
    return optimizer


def _optimizer(
    cls: Any, groups: list[dict[str, Any]], arguments: dict[str, Any], model: nn.Module, path: str
) -> Any:
    params = [param for group in groups for param in group["params"]]
    chosen = {"fused", "foreach", "differentiable", "capturable"} & set(arguments).union(*groups)
    accepted = inspect.signature(cls).parameters
    if not chosen and "foreach" in accepted and len(set(map(is_sharded, params))) > 1:
        arguments["foreach"] = False  # One kernel cannot take shards and whole tensors.
    elif not chosen and "fused" in accepted and can_fuse(cls, model, params):
        dampened = any(settings.get("dampening") for settings in (arguments, *groups))
        arguments["fused"] = not dampened
    elif not chosen and not has_sparse_gradients(model):
        cls = for_complex(cls, params)
    # A class may demand an argument, such as lr, which only its group gives.
    required = [n for n, p in list(accepted.items())[1:] if p.default is p.empty and n in groups[0]]
    return _construct(cls, groups, {name: groups[0][name] for name in required} | arguments, path)


def _groups(params: Mapping[str, Tensor], rules: Any, cls: Any, path: str) -> list[dict[str, Any]]:
    """Make one group for each combination of rules that some parameter matches. Later rules win."""
    if not isinstance(rules, list) or not all(isinstance(rule, Mapping) for rule in rules):
        raise ConfigError(f"'{path}' must be a list of sections, each with 'match' and settings.")
    matched: dict[str, tuple[int, ...]] = dict.fromkeys(params, ())
    settings, names = [], []
    for index, written in enumerate(rules):
        rule = {str(key).lower(): value for key, value in written.items()}
        if not (patterns := rule.pop("match", None)):
            raise ConfigError(f"'{path}.{index}' needs 'match': a name pattern, or a list of them.")
        names.append(str(rule.pop("name", f"group{index}")))
        if "class" in rule:
            rule_class, arguments = read_optimizer(rule, f"{path}.{index}")
            settings.append(arguments | {"class": rule_class})
        else:
            settings.append(_arguments(cls, rule, f"{path}.{index}"))
        for pattern in patterns if isinstance(patterns, list) else [patterns]:
            if not (matching := [n for n in params if fnmatch.fnmatchcase(n, str(pattern))]):
                raise ConfigError(
                    f"the pattern '{pattern}' in '{path}.{index}' matches no parameter. Use * as "
                    f"a wildcard. The parameters are: {listing(params)}."
                )
            matched.update({name: tuple(sorted({*matched[name], index})) for name in matching})
    groups = []
    for combination in sorted(set(matched.values())):
        group: dict[str, Any] = {"params": [params[n] for n in params if matched[n] == combination]}
        if rules:
            group["name"] = "+".join(names[index] for index in combination) or "default"
        for index in combination:
            group.update(settings[index])
        groups.append(group)
    return groups


def build_scheduler(
    section: Section | list[Section] | None,
    optimizer: Optimizer,
    length: RunLength | None,
    monitored: Monitored | None,
    path: str = "scheduler",
) -> Any:
    """The run's `length` and the mode of what is `monitored` fill in what a section leaves out."""
    if section is None:
        return None
    if isinstance(section, list):
        places = [(entry, f"{path}.{index}") for index, entry in enumerate(section)]
        return [build_scheduler(entry, optimizer, length, monitored, at) for entry, at in places]
    if "class" not in section:
        raise ConfigError(f"'{path}' needs a 'class', unless the scheduler is passed or built.")
    cls, arguments = read_scheduler(section, path)
    is_plateau = getattr(cls, "__name__", "") in ("ReduceLROnPlateau", "PlateauLRScheduler")
    if is_plateau and monitored and "mode" not in arguments:
        metric = section.get("monitor", monitored.main)
        if metric != monitored.main and not monitored.find_mode(metric):
            raise ConfigError(f"cannot tell which way {metric} improves. Set '{path}.mode'.")
        arguments["mode"] = monitored.mode(metric)
    if name := _missing_length(cls, arguments):
        unit = {"step": "steps", "epoch": "epochs"}.get(section.get("frequency", "step"))
        arguments[name] = length.total(unit) if length and unit else None
        if arguments[name] is None:
            raise ConfigError(
                f"{cls.__name__} needs the length of the run, which is unknown. Set "
                f"'{path}.{name}', max_steps or steps_per_epoch."
            )
    return _construct(cls, optimizer, arguments, path)


def _missing_length(cls: Any, arguments: Section) -> str | None:
    """The argument that is to be filled in with the run's length, if there is one."""
    return None if {_LENGTHS.get(cls), "epochs"} & set(arguments) else _LENGTHS.get(cls)


def with_frequencies(section: Any) -> Any:
    """A scheduler whose length Treadle fills in counts steps, unless its section says otherwise."""
    if isinstance(section, list):
        return list(map(with_frequencies, section))
    is_filled = section and "class" in section and _missing_length(*read_scheduler(section, ""))
    return {"frequency": "step", **section} if is_filled else section


def _construct(cls: Any, first: Any, arguments: dict[str, Any], path: str) -> Any:
    try:
        return cls(first, **arguments)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"bad settings in '{path}' for {cls.__name__}: {error}") from error


def can_fuse(cls: Any, model: nn.Module, params: Sequence[Tensor]) -> bool:
    """Whether `cls` can be given `fused=True`."""
    if cls is optim.SGD and any(map(is_sharded, params)):  # DTensor has no such kernel.
        return False
    if cls is optim.Adagrad:
        has_kernel = all(param.is_cpu for param in params)
    else:
        has_kernel = cls in _FUSED and all(_has_kernel(cls, param.device) for param in params)
    suited = all(param.is_floating_point() and _suits_kernels(param) for param in params)
    return has_kernel and suited and not has_sparse_gradients(model)


def can_skip_on_device(optimizer: optim.Optimizer) -> bool:
    """Whether its step does nothing if `found_inf` is set."""
    if len(members := members_of(optimizer)) > 1:
        return all(map(can_skip_on_device, members))
    cls, params = type(optimizer), parameters_of(optimizer)
    return (
        cls in _FUSED
        and all(group["fused"] and not group.get("dampening") for group in optimizer.param_groups)
        and all(not is_sharded(param) and _can_skip(cls, param.device) for param in params)
    )


@functools.cache
def _has_kernel(cls: Any, device: torch.device) -> bool:
    if not backends.is_accelerator(device):
        return device.type == "cpu"
    return backends.works(lambda: _stepped(cls, device, found_inf=None) < 1)


@functools.cache
def _can_skip(cls: Any, device: torch.device) -> bool:
    return backends.works(lambda: _stepped(cls, device, torch.ones((), device=device)) == 1)


def _stepped(cls: Any, device: torch.device, found_inf: Tensor | None) -> float:
    """What a fused step makes of a weight of 1. Torch takes every plug-in to have the kernels."""
    weight = torch.ones(1, dtype=torch.float32, device=device)
    weight.grad = torch.ones_like(weight)
    optimizer = cls([weight], lr=0.1, fused=True)
    optimizer.found_inf = optimizer.grad_scale = found_inf
    optimizer.step()
    return float(weight)


def for_complex(cls: Any, params: Sequence[Tensor]) -> Any:
    """`cls`, or a subclass that is faster. Torch steps complex CPU tensors one by one."""
    suited = any(map(torch.is_complex, params)) and all(
        p.is_cpu and not p.is_conj() and _suits_kernels(as_real(p.detach())) for p in params
    )
    return {optim.Adam: Adam, optim.AdamW: AdamW}.get(cls, cls) if suited else cls


def has_sparse_gradients(model: nn.Module) -> bool:
    return any(isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse for m in model.modules())


def _suits_kernels(param: Tensor) -> bool:
    # Sharded CPU tensors and 16-bit ones have no dependable fused kernels.
    return is_gapless(param) and not (
        param.is_cpu and (is_sharded(param) or param.element_size() < 4)
    )
