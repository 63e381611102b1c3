"""The submodules that an option names, by class or by path."""

import fnmatch

from torch import nn

from treadle.errors import ConfigError, listing


def find(model: nn.Module, patterns: list[str], option: str) -> dict[str, nn.Module]:
    """The outermost that match, by their paths."""
    callable_modules = {
        path: module
        for path, module in model.named_modules()
        if path and not isinstance(module, nn.ModuleList | nn.ModuleDict)
    }
    matched = set()
    for pattern in patterns:
        matching = {
            path
            for path, module in callable_modules.items()
            if fnmatch.fnmatchcase(path, pattern)
            or pattern in [cls.__name__ for cls in type(module).__mro__]
        }
        if not matching:
            raise ConfigError(
                f"'{pattern}' in {option} matches no submodule. The model has: "
                f"{listing(callable_modules)}."
            )
        matched |= matching
    return {
        path: module
        for path, module in callable_modules.items()
        if path in matched and not any(path.startswith(f"{outer}.") for outer in matched)
    }
