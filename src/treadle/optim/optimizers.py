"""The adapter through which the loop steps, saves and restores an optimiser."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treadle.compute.calling import inherits
from treadle.compute.modules import Modules
from treadle.errors import ConfigError
from treadle.optim import fusing, passed
from treadle.optim.fusing import fused_adam
from treadle.optim.multi import kind_of, members_of
from treadle.optim.phase import Phase, Stepped
from treadle.optim.rates import Rates
from treadle.optim.schedulers import SchedulerAdapter, SchedulerRules
from treadle.optim.settings import assign, parameters_of, plain, settings_of
from treadle.system import torch_private
from treadle.system.snapshot import Snapshot

# Activation checkpointing may be turned on within a run, and leaves the model's keys alone.
_WRAPPER = "_checkpoint_wrapped_module."
#: Stands for `on_fit_start`, among the epochs at whose start groups were added.
BEFORE_EPOCHS = -1
_FUSABLE = {(nn.Parameter, True, torch.float32)}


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
        given = phase.schedulers or [Stepped(None)]
        self.schedulers = [SchedulerAdapter(one, self.raw, rules) for one in given]
        self.rates = Rates(self.raw, self.schedulers)
        self.rates.apply_scales()
        self.rates.join_courses()
        #: Those with a `zero_grad` of their own, which may clear more than the gradients.
        self.own_zero_grad = [
            member.zero_grad
            for member in self.members
            if hasattr(member, "zero_grad")
            and not inherits(member.zero_grad, torch.optim.Optimizer)
        ]
        #: The settings before any schedule has acted on them.
        self.initial = settings_of(self.raw)
        #: For each of the last groups, if hooks have added any, the epoch in which that was.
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
        #: Each group's parameters by name. One that is in no module goes by place and shape.
        self.names = _names(self.raw, self._known)
        self._layouts = fusing.match_layouts(self.raw) if fusing.is_fused(self.raw) else None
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
        own = set(map(id, self.params))
        for member in self.members:
            for param in [param for param in getattr(member, "state", ()) if id(param) not in own]:
                if isinstance(param, Tensor):
                    del member.state[param]

    def hide_groups_since(self, epoch: int) -> None:
        """From a starting hook that is repeated, and will add them again. Loading undoes it."""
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
                fusing.start_momentum(member)
            if not is_watched and member.step == public_step:
                bare_step()
            elif self._layouts is not None and torch_private.step_hooks(member)[0]:
                with member.register_step_pre_hook(self._follow_layouts):  # Hooks may assign too.
                    member.step()
            else:
                member.step()

    def step_unless(self, found_inf: Tensor | None, grad_scale: Tensor | None) -> None:
        """For a fused optimiser, which reads these two as GradScaler would set them."""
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
                self._layouts = fusing.match_layouts(self.raw)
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
        wrapped = {name: one.state_dict()["state"] for name, one in self.wrapped().items()}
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
            "more_schedulers": [one.state_dict() for one in self.schedulers[1:]],
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """A checkpoint's must have been through `resuming` first."""
        self.regroup(saved)
        for name, param in self._unowned().items():
            if name in saved["unowned"]:
                param.detach().copy_(saved["unowned"][name])
        self._load_optimizer(saved)
        if saved["dtypes"] == self.dtypes():  # If not, the model was converted on purpose.
            self._undo_casts(saved["optimizer"]["state"])
        fusing.lay_out_like_parameters(self.raw)  # A checkpoint's tensors are all contiguous.
        for scheduler, own in zip(self.schedulers, [saved, *saved["more_schedulers"]], strict=True):
            scheduler.load_state_dict(own)
        if "steps_to_replay" in saved:
            self.rates.replay(saved["steps_to_replay"])

    def _load_optimizer(self, saved: Mapping[str, Any]) -> None:
        raw, wrapped = self.raw, self.wrapped()
        before = [dict(group) for group in raw.param_groups]
        sharing = [one for one in wrapped.values() if one.param_groups is raw.param_groups]
        for name in saved["wrapped"].keys() & wrapped.keys():
            own = wrapped[name].state_dict() | {"state": saved["wrapped"][name]}
            wrapped[name].load_state_dict(own)
        raw.load_state_dict(saved["optimizer"])
        for one in sharing:
            one.param_groups = raw.param_groups
        for group, old in zip(raw.param_groups, before, strict=True):
            for key in group.keys() & old.keys():  # Loading has replaced settings that are tensors.
                if not isinstance(group[key], float):  # Unless the run itself had.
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
        passed.note_fit(self.raw, self.initial, self.schedulers)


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
