"""Steps, saves and restores an optimiser, and keeps track of its learning rates."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim

from treadle.distributed.collectives import as_real
from treadle.errors import ConfigError
from treadle.model.modules import Modules
from treadle.model.signatures import inherits
from treadle.optim import reuse
from treadle.optim.groups import assign, kind_of, members_of, parameters_of, plain, settings_of
from treadle.optim.phase import Phase, SchedulerSpec
from treadle.optim.scheduler import SchedulerAdapter, SchedulerRules, is_timms
from treadle.system import torch_private
from treadle.system.snapshot import Snapshot
from treadle.system.tensors import is_gapless

# Activation checkpointing may be turned on within a run, and leaves the model's keys alone.
_WRAPPER = "_checkpoint_wrapped_module."
#: This stands for `on_fit_start`, among the epochs at whose start groups were added.
BEFORE_EPOCHS = -1
_FUSABLE = {(nn.Parameter, True, torch.float32)}
#: This stands for a rate of 0, so that a course which passes through 0 can be scaled back up.
_TINY = 2.0**-100
_ONE = torch.ones((), dtype=torch.float32, device="cpu")
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "sum")


class OptimizerAdapter:
    """`raw` is torch's or the user's own object. Phases that share one share its adapter.

    Support for a new kind of optimiser goes here, unless it changes how the gradient is made.
    """

    def __init__(self, phase: Phase, modules: Modules, rules: SchedulerRules) -> None:
        self.raw: Any = phase.optimizer
        self.name = phase.name
        self.members = members_of(self.raw)
        #: Schedule-free ones, which keep other weights for evaluation than for training.
        self.with_modes = [m for m in self.members if hasattr(m, "train") and hasattr(m, "eval")]
        self._modules, self._known = modules, _by_name(modules)
        self._first_names = set(self._known)
        #: Each parameter that `add_param_group` has taken out of a group, with its place there.
        self._moved: list[tuple[int, int, Tensor]] = []
        add = getattr(self.raw, "add_param_group", None)
        vars(self.raw)["add_param_group"] = functools.partial(self._add_group, add)
        self.switch("train")
        given = phase.schedulers or [SchedulerSpec(None)]
        self.schedulers = [SchedulerAdapter(entry, self.raw, rules) for entry in given]
        self.rates = Rates(self.raw, self.schedulers)
        self.rates.apply_scales()
        self.rates.join_courses()
        #: The members' own `zero_grad` methods, which may clear more than the gradients.
        self.own_zero_grad = [
            member.zero_grad
            for member in self.members
            if hasattr(member, "zero_grad")
            and not inherits(member.zero_grad, torch.optim.Optimizer)
        ]
        #: The settings before any schedule has acted on them.
        self.initial = settings_of(self.raw)
        #: The epoch in which each of the last groups was added, if hooks have added any.
        self.added: list[int] = []
        #: Whether user code has changed what the groups hold, so that a resume must do so too.
        self._is_edited = False
        _move_state_to_parameters(self.raw)
        self._index()

    def _index(self) -> None:
        self.params = parameters_of(self.raw)
        self._ids = list(map(id, self.params))
        self._sizes = [len(member.param_groups) for member in self.members]
        self.complex_params = [param for param in self.params if param.is_complex()]
        #: Each group's parameters by name. A parameter that is in no module goes by its place and
        #: shape.
        self.names = _names(self.raw, self._known)
        self._layouts = match_layouts(self.raw) if is_fused(self.raw) else None
        #: The hooks on the members' steps. Any of these is true while there is such a hook.
        self.step_hooks = [x for member in self.members for x in torch_private.step_hooks(member)]
        self._steps = [(member, member.step, quickest_step(member)) for member in self.members]

    def __str__(self) -> str:
        return kind_of(self.raw)

    def switch(self, mode: str) -> None:
        self.mode = mode
        for member in self.with_modes:
            getattr(member, mode)()

    def _add_group(self, add: Any, param_group: dict[str, Any]) -> None:
        """Stands in for `add_param_group`, which refuses a parameter that has a group already.

        An optimiser that Treadle builds holds the frozen parameters too, so these have to move.
        """
        given = param_group["params"]
        param_group["params"] = given = [given] if isinstance(given, Tensor) else list(given)
        wanted = {id(entry[1] if isinstance(entry, tuple) else entry) for entry in given}
        for index, group in enumerate(self.raw.param_groups):
            for place in reversed(range(len(group["params"]))):
                if id(group["params"][place]) in wanted:
                    self._moved.append((index, place, group["params"].pop(place)))
        add(param_group)

    def has_changed(self) -> bool:
        """Whether user code has swapped, added or removed parameters since `follow`."""
        groups = self.raw.param_groups
        ids = [id(param) for group in groups for param in group["params"]]
        return ids != self._ids or len(groups) != len(self.initial)

    def follow(self, epoch: int) -> None:
        """Take the groups as they are now. Any new one counts as added in this epoch."""
        before = len(self.initial)
        self._find_names()
        if [len(member.param_groups) for member in self.members[:-1]] != self._sizes[:-1]:
            raise ConfigError("of several optimisers, only the last can be given more groups.")
        held = {name: param for name, param in self._known.items() if name in self._first_names}
        if any(name[0] == "#" for names in _names(self.raw, held)[before:] for name in names):
            raise ConfigError(
                "add_param_group needs parameters that the trainer held when fit began, or the "
                "run could not resume. Make their module beforehand."
            )
        for scheduler in self.schedulers:
            scheduler.adopt_groups(before)
        self.initial += settings_of(self.raw)[before:]
        self.added += [epoch] * (len(self.raw.param_groups) - before)
        self._is_edited = True
        self._index()
        self._drop_orphaned_state()

    def _find_names(self) -> None:
        self._modules.index(self._modules.roots)
        named = _by_name(self._modules)
        # Pruning renames a parameter, which then keeps the name that it began with.
        present = set(map(id, named.values()))
        self._known = named | {name: p for name, p in self._known.items() if id(p) in present}

    def regroup(self, saved: Mapping[str, Any]) -> None:
        """Have just those added groups that a saved state has."""
        was_edited = self._is_edited or saved["is_edited"]
        self._is_edited = saved["is_edited"]
        if self.has_changed():  # A repeated starting hook may have swapped a parameter again.
            self._find_names()
        if saved["names"] == self.names == _names(self.raw, self._known):
            self.added = list(saved["added"])
            return
        self.drop_added_groups()
        built = len(self.initial)
        if built == len(saved["names"]) - len(saved["added"]):
            for names, settings in zip(
                saved["names"][built:], saved["initial"][built:], strict=True
            ):
                params = [self._known[name] for name in names if name in self._known]
                self.raw.add_param_group(plain(settings) | {"params": params})
            for group, names in zip(self.raw.param_groups, saved["names"], strict=True):
                if was_edited and self._known.keys() >= set(names):
                    group["params"][:] = [self._known[name] for name in names]
            self.follow(BEFORE_EPOCHS)
        self.added, self._is_edited = list(saved["added"]), saved["is_edited"]

    def drop_added_groups(self) -> None:
        built = len(self.initial) - len(self.added)
        if surplus := len(self.raw.param_groups) - built:
            del self.members[-1].param_groups[-surplus:]
        while self._moved:
            index, place, param = self._moved.pop()
            if index < built:
                self.raw.param_groups[index]["params"].insert(place, param)
        for scheduler in self.schedulers:
            scheduler.drop_groups(len(self.initial), built)
        self.initial, self.added = self.initial[:built], []
        self._index()
        self._drop_orphaned_state()

    def _drop_orphaned_state(self) -> None:
        """Torch cannot save the state of a parameter that is in no group."""
        held = set(map(id, self.params))
        for member in self.members:
            for param in [param for param in getattr(member, "state", ()) if id(param) not in held]:
                if isinstance(param, Tensor):
                    del member.state[param]

    def hide_groups_since(self, epoch: int) -> None:
        """Hide added groups from a repeated starting hook, which will add them again.

        Loading the state undoes this.
        """
        if hidden := sum(added >= epoch for added in self.added):
            del self.members[-1].param_groups[-hidden:]

    def trainable(self) -> list[Tensor]:
        params = [param for param in self.params if param.requires_grad]
        if not params:
            raise ConfigError(f"every parameter of phase '{self.name}' is frozen.")
        return params

    def step(self) -> None:
        if self._layouts is not None:
            self._follow_layouts()
        is_watched = any(self.step_hooks) or torch_private.is_profiling()
        for member, public_step, bare_step in self._steps:
            if self._layouts is not None and type(member) is torch.optim.SGD:
                start_momentum(member)
            if not is_watched and member.step == public_step:
                bare_step()
            elif self._layouts is not None and torch_private.step_hooks(member)[0]:
                with member.register_step_pre_hook(self._follow_layouts):  # Hooks may assign too.
                    member.step()
            else:
                member.step()

    def step_unless(self, found_inf: Tensor | None, grad_scale: Tensor | None) -> None:
        """Step a fused optimiser, which reads `found_inf` and `grad_scale` as GradScaler would set
        them.
        """
        for member in self.members:
            member.found_inf, member.grad_scale = found_inf, grad_scale
        try:
            self.step()
        finally:
            for member in self.members:
                del member.found_inf, member.grad_scale

    def _follow_layouts(self, *_: Any) -> None:
        """User code may assign a `.data` or `.grad` of another layout, such as a factor of a QR."""
        for param, (strides, shape) in zip(self.params, self._layouts or (), strict=True):
            grad, is_moved = param.grad, param.stride() != strides or param.shape != shape
            if is_moved or (grad is not None and grad.stride() != strides):
                self._layouts = match_layouts(self.raw)
                return

    def wrapped(self) -> dict[str, Any]:
        """The optimisers inside it with a state of their own, such as SAM's, by attribute."""
        held = {n: x for n, x in vars(self.raw).items() if isinstance(x, torch.optim.Optimizer)}
        return {n: x for n, x in held.items() if n[0] != "_" and x.state is not self.raw.state}

    def _unowned(self) -> dict[str, Tensor]:
        """The parameters that are in no module of the trainer, and so are saved here."""
        groups = enumerate(zip(self.names, self.raw.param_groups, strict=False))
        return {
            f"{index} {name}": param
            for index, (names, group) in groups
            for name, param in zip(names, group["params"], strict=False)
            if name.startswith("#")
        }

    def dtypes(self) -> list[str]:
        return sorted({str(param.dtype) for param in self.params})

    def state_dict(self) -> dict[str, Any]:
        state = self.raw.state_dict()
        wrapped = {name: inner.state_dict()["state"] for name, inner in self.wrapped().items()}
        return {
            "wrapped": wrapped,
            "added": self.added,
            "is_edited": self._is_edited,
            "unowned": {name: param.detach() for name, param in self._unowned().items()},
            "class": kind_of(self.raw),
            "optimizer": state | {"param_groups": plain(state["param_groups"])},
            "names": self.names,
            "dtypes": self.dtypes(),
            "initial": self.initial,
            **self.schedulers[0].state_dict(),
            "more_schedulers": [scheduler.state_dict() for scheduler in self.schedulers[1:]],
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """A checkpoint's must have been through `resuming` first."""
        self.regroup(saved)
        for name, param in self._unowned().items():
            if name in saved["unowned"]:
                param.detach().copy_(saved["unowned"][name])
        self._load_optimizer(saved)
        # Other dtypes mean that the model was converted on purpose.
        if saved["dtypes"] == self.dtypes():
            self._undo_casts(saved["optimizer"]["state"])
        lay_out_like_parameters(self.raw)  # A checkpoint's tensors are all contiguous.
        for scheduler, scheduler_saved in zip(
            self.schedulers, [saved, *saved["more_schedulers"]], strict=True
        ):
            scheduler.load_state_dict(scheduler_saved)
        if "steps_to_replay" in saved:
            self.rates.replay(saved["steps_to_replay"])

    def _load_optimizer(self, saved: Mapping[str, Any]) -> None:
        raw, wrapped = self.raw, self.wrapped()
        before = [dict(group) for group in raw.param_groups]
        sharing = [inner for inner in wrapped.values() if inner.param_groups is raw.param_groups]
        for name in saved["wrapped"].keys() & wrapped.keys():
            inner_state = wrapped[name].state_dict() | {"state": saved["wrapped"][name]}
            wrapped[name].load_state_dict(inner_state)
        raw.load_state_dict(saved["optimizer"])
        for member in sharing:
            member.param_groups = raw.param_groups
        for group, old in zip(raw.param_groups, before, strict=True):
            for key in group.keys() & old.keys():  # Loading has replaced settings that are tensors.
                if not isinstance(group[key], float):  # A float was put there by the run itself.
                    assign(old, key, group[key])
                    group[key] = old[key]

    def _undo_casts(self, saved: Mapping[Any, Any]) -> None:
        """Loading gives all state its parameter's dtype, which would round fp32 moments to bf16."""
        for index, param in enumerate(self.params):
            live = self.raw.state.get(param, {})
            for key, before in saved.get(index, {}).items():
                now = live.get(key)
                tensors = isinstance(before, Tensor) and isinstance(now, Tensor)
                if tensors and key != "step" and before.dtype != now.dtype:
                    live[key] = before.to(now.device)

    def close(self) -> None:
        vars(self.raw).pop("add_param_group", None)
        reuse.note_fit(self.raw, self.initial, self.schedulers)


def quickest_step(optimizer: Any) -> Callable[[], Any]:
    """A function that does the work of `optimizer.step`, for as long as nothing hooks into that."""
    step, group = torch_private.bare_step(optimizer), optimizer.param_groups[0]
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and step != optimizer.step
    if is_adam and group["fused"] and all(param.is_cpu for param in group["params"]):
        return functools.partial(_step_fused_adam, optimizer, step)
    return step


def _step_fused_adam(optimizer: Any, otherwise: Callable[[], Any]) -> None:
    """Call the kernel directly, for one group whose parameters are float32 and have moments."""
    (group, *others), state = optimizer.param_groups, optimizer.state
    params = [param for param in group["params"] if param.grad is not None]
    states = [state.get(param) for param in params]
    kinds = {(type(param), param.is_cpu, param.dtype) for param in params}
    if kinds == _FUSABLE and all(states) and group["fused"] and not others:
        fused_adam(optimizer, group, params, [param.grad for param in params], states)
    else:
        otherwise()


def evaluation_weights(optimizers: Sequence[OptimizerAdapter]) -> Snapshot:
    """Switch schedule-free optimisers to eval. The snapshot gives the very same bits back."""
    before = Snapshot()
    for optimizer in optimizers:
        if optimizer.with_modes and optimizer.mode == "train":
            before.values(optimizer.params).on_restore(optimizer.switch, "train")
            optimizer.switch("eval")
    return before


def _move_state_to_parameters(optimizer: Any) -> None:
    """Adagrad, for one, makes its state at once, which may be before the model is moved."""
    for group in optimizer.param_groups:
        counts_on_host = not (group.get("fused") or group.get("capturable"))
        for param in group["params"]:
            state = getattr(optimizer, "state", {}).get(param, {})
            for key, value in state.items():
                left_behind = isinstance(value, Tensor) and value.is_cpu and not param.is_cpu
                if left_behind and not (key == "step" and counts_on_host):
                    state[key] = value.to(param.device)


def _by_name(modules: Modules) -> dict[str, Tensor]:
    return {name.replace(_WRAPPER, ""): param for name, param in modules.parameters.items()}


def _names(optimizer: Any, known: Mapping[str, Tensor]) -> list[list[str]]:
    names = {id(param): name for name, param in known.items()}
    return [
        [names.get(id(p)) or f"#{n} {tuple(p.shape)}" for n, p in enumerate(group["params"])]
        for group in optimizer.param_groups
    ]


def factors_between(before: Sequence[Any], now: Sequence[Any]) -> list[float]:
    """The factor by which each group's rate has changed.

    A group that has been added since, or has no rate, gets 1.
    """
    pairs = zip([*before, *now[len(before) :]], now, strict=False)
    return [1.0 if None in (a, b) else (float(b) or _TINY) / (float(a) or _TINY) for a, b in pairs]


class Rates:
    """Many schedulers set a rate anew from its base, so whatever else changes it rescales that."""

    def __init__(self, optimizer: Any, schedulers: Sequence[SchedulerAdapter]) -> None:
        self._optimizer, self._schedulers = optimizer, schedulers

    def read(self) -> list[Any]:
        """Each group's rate. A rate that is a tensor is copied, since schedules write to it."""
        rates = [group.get("lr") for group in self._optimizer.param_groups]
        return [rate.clone() if isinstance(rate, Tensor) else rate for rate in rates]

    def marks(self) -> list[Any]:
        """Values that change whenever the rates do, and that take no wait for a device."""
        rates = [group.get("lr") for group in self._optimizer.param_groups]
        return [(id(x), torch_private.version(x)) if isinstance(x, Tensor) else x for x in rates]

    def positions(self) -> list[Any]:
        return [getattr(scheduler.raw, "last_epoch", None) for scheduler in self._schedulers]

    def rescale(self, factors: Sequence[float], but: SchedulerAdapter | None = None) -> None:
        for scheduler in self._schedulers:
            if scheduler is not but:
                scheduler.rescale(factors)

    def _multiply(self, factors: Sequence[float], keys: Sequence[str]) -> None:
        for group, factor in zip(self._optimizer.param_groups, factors, strict=False):
            for key in group.keys() & keys:
                assign(group, key, group[key] * factor)

    def apply_scales(self) -> None:
        """timm leaves its layer decay to its own schedulers. Others may have applied it already."""
        groups = self._optimizer.param_groups
        scales = [group.get("lr_scale", 1.0) for group in groups]
        if set(scales) == {1} or any(is_timms(scheduler.raw) for scheduler in self._schedulers):
            return
        bases = [float(group.get("initial_lr", group["lr"])) for group in groups]
        courses = [[float(group["lr"]) for group in groups], bases]
        if len(set(scales)) == 1:  # Then only the optimiser's own rate can tell.
            usual = self._optimizer.defaults.get("lr")
            is_applied = self._schedulers[0].raw is None and bases[0] != usual
        else:
            is_applied = any(_are_proportional(rates, scales) for rates in courses if any(rates))
        if not is_applied:
            self.rescale(scales)
            is_cycle = "max_lr" in groups[0]  # A cycle's base is rescaled already.
            self._multiply(scales, ["lr"] if is_cycle else ["lr", "initial_lr"])

    def join_courses(self) -> None:
        """A scheduler that starts at the base rate goes on from where a later one has put that."""
        for scheduler in self._schedulers[:-1]:
            last_rates: Any = getattr(scheduler.raw, "get_last_lr", list)()
            if last_rates and last_rates == getattr(scheduler.raw, "base_lrs", None):
                scheduler.rescale(factors_between(last_rates, self.read()))

    def step(self, scheduler: SchedulerAdapter, metric: float | None) -> None:
        if len(self._schedulers) == 1:
            return scheduler.step(metric)
        before = self.read()
        scheduler.step(metric)
        self.rescale(factors := factors_between(before, self.read()), but=scheduler)
        if scheduler.on_plateau:
            earlier = [*scheduler.cuts, *[1.0] * len(factors)]
            scheduler.cuts = [a * b for a, b in zip(earlier, factors, strict=False)]

    def replay(self, counts: Sequence[int]) -> None:
        """Step each scheduler so often, from its start. A plateau scheduler's cuts still hold."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for scheduler, count in zip(self._schedulers, counts, strict=True):
                for _ in range(count):
                    self.step(scheduler, None)
        for scheduler in self._schedulers:
            if len(scheduler.cuts) == len(self._optimizer.param_groups):
                self.rescale(scheduler.cuts, but=scheduler)
                self._multiply(scheduler.cuts, ["lr"])


def _are_proportional(rates: Sequence[float], scales: Sequence[float]) -> bool:
    pairs = zip(rates, scales, strict=True)
    return all(math.isclose(rate * scales[0], rates[0] * scale) for rate, scale in pairs)


def is_fused(optimizer: optim.Optimizer) -> bool:
    return any(isinstance(member, _OverRealViews) for member in members_of(optimizer)) or any(
        group.get("fused") for group in optimizer.param_groups
    )


def start_momentum(optimizer: optim.Optimizer) -> None:
    """Fused SGD fails on a parameter whose first gradient comes late. Undampened, zero is exact."""
    for group in optimizer.param_groups:
        if group["dampening"] or not (group["momentum"] and group["fused"]):
            continue
        for param in group["params"]:
            if param.grad is not None and "momentum_buffer" not in optimizer.state[param]:
                optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)


def match_layouts(optimizer: optim.Optimizer) -> list[tuple[Any, Any]]:
    """Fused kernels pair elements by their place in memory, and on the CPU they do not check.

    Returns the strides and the shape that each parameter now shares with its gradient and moments.
    """
    params = parameters_of(optimizer)
    for param in params:
        state = optimizer.state.get(param, {})
        if any(getattr(state.get(key), "shape", param.shape) != param.shape for key in _MOMENTS):
            raise ConfigError(
                f"a parameter now has shape {tuple(param.shape)}, but the optimiser's state for it "
                "has another. Resize that too, or drop it with self.optimizer.state.pop(parameter)."
            )
        if not is_gapless(param):
            param.data = param.data.contiguous()
    lay_out_like_parameters(optimizer)
    return [(param.stride(), param.shape) for param in params]


def lay_out_like_parameters(optimizer: optim.Optimizer) -> None:
    for param in parameters_of(optimizer):
        param.grad = _like(param, param.grad)
        state = optimizer.state.get(param, {})
        state.update({key: _like(param, value) for key, value in state.items()})


def _like(param: Tensor, value: Any) -> Any:
    alike = isinstance(value, Tensor) and value.shape == param.shape and not value.is_sparse
    if alike and value.stride() != param.stride():
        return torch.empty_like(param, dtype=value.dtype).copy_(value)
    return value


def fused_adam(
    optimizer: optim.Optimizer,
    group: Mapping[str, Any],
    params: list[Tensor],
    grads: list[Tensor],
    states: Sequence[Mapping[str, Tensor]],
) -> None:
    """Run Adam's or AdamW's fused kernel on real CPU tensors."""
    is_decoupled = group.get("decoupled_weight_decay", isinstance(optimizer, optim.AdamW))
    steps = [state["step"] for state in states]
    torch_private.foreach_add(steps, [_ONE] * len(steps))
    with torch.set_grad_enabled(False):
        torch_private.FUSED_ADAM_KERNELS[is_decoupled](
            params,
            grads,
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
            steps,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
        )


class _OverRealViews(optim.Optimizer):
    """Torch's Adam takes a complex number as two real ones, so the fused kernel can do its work.

    The state and the groups are those of torch's own class, which can load them.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            params = [param for param in group["params"] if param.grad is not None]
            states = [self._real_state(param, group["amsgrad"]) for param in params]
            grads = [as_real(param.grad.resolve_conj()) for param in params]
            if params:
                fused_adam(self, group, [as_real(p.detach()) for p in params], grads, states)
        return loss

    def _real_state(self, param: Tensor, amsgrad: bool) -> dict[str, Tensor]:
        state = self.state[param]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if amsgrad else 2]:
                state[name] = torch.zeros_like(param)
        return {name: as_real(value) for name, value in state.items()}


# A checkpoint names its optimiser's class, so these keep torch's names.
class Adam(_OverRealViews, optim.Adam): ...


class AdamW(_OverRealViews, optim.AdamW): ...
