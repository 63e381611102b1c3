"""What each option's field says of it: whether it is live, local, secret, or defines the run."""

import dataclasses
import functools
from typing import Any, NamedTuple


class Traits(NamedTuple):
    #: A hook may change it during a run. Any other option is read when the run starts.
    live: bool = False
    #: Each rank keeps its own value. For any other option, rank 0's holds.
    local: bool = False
    #: It may hold a password or a token, which is masked wherever the config is recorded.
    secret: bool = False
    #: It bears on the result, unlike logging, saving and the choice of hardware.
    defines_run: bool = True


# Nothing is known of the options that users add, so their code alone decides what they do.
_USERS = Traits(live=True, local=True, secret=True)


def option(default: Any = None, **traits: bool) -> Any:
    """A field with traits other than the usual. A callable `default` makes the value."""
    kind = "default_factory" if callable(default) else "default"
    return dataclasses.field(**{kind: default}, metadata={"traits": Traits(**traits)})


def traits_of(config: Any) -> dict[str, Traits]:
    """By option. One that a user's subclass declares again stays Treadle's."""
    return _of_class(config.__class__)


@functools.cache
def _of_class(cls: Any) -> dict[str, Traits]:
    found = dict.fromkeys((field.name for field in dataclasses.fields(cls)), _USERS)
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("treadle."):
            found |= {f.name: f.metadata.get("traits", Traits()) for f in dataclasses.fields(base)}
    return found
