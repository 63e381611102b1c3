"""Finding the line of the user's own code that is to blame for something."""

import contextlib
import inspect
import linecache
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch

_OWN = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), "<frozen")
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))


def _is_users(file: str) -> bool:
    """A library's model counts, since it is where the user has to look."""
    is_python = file.startswith(sysconfig.get_path("stdlib")) and not file.startswith(_INSTALLED)
    return not (is_python or file.startswith(_OWN))


def _place(file: str, line: int) -> str:
    return f"{file}:{line}, `{linecache.getline(file, line).strip()}`"


def of_error(error: BaseException) -> str | None:
    frames = [x for x in traceback.extract_tb(error.__traceback__) if _is_users(x.filename)]
    return _place(frames[-1].filename, frames[-1].lineno or 0) if frames else None


def of_function(function: Any) -> str | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return _place(code.co_filename, code.co_firstlineno) if code else None


@contextlib.contextmanager
def of_change(look: Callable[[], Any]) -> Iterator[list[str]]:
    """Gives the line within the block at which `look()` first changes. It is slow."""
    found: list[str] = []
    before, debugger = look(), sys.gettrace()
    lines: list[tuple[str, int]] = []

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        if found or not _is_users(frame.f_code.co_filename):
            return None
        if lines and look() != before:
            found.append(_place(*lines[-1]))
        if event == "return":
            lines.pop()
        else:
            lines[len(lines) - (event != "call") :] = [(frame.f_code.co_filename, frame.f_lineno)]
        return trace

    sys.settrace(debugger or trace)
    try:
        yield found
    finally:
        sys.settrace(debugger)
