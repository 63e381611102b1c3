"""Finds the line of the user's own code that is to blame for an error."""

import sysconfig
import traceback
from pathlib import Path

import torch

_OWN = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), "<frozen")
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))


def _is_users(file: str) -> bool:
    """A library's model counts, since it is where the user has to look."""
    is_python = file.startswith(sysconfig.get_path("stdlib")) and not file.startswith(_INSTALLED)
    return not (is_python or file.startswith(_OWN))


def users_line(error: BaseException) -> str | None:
    frames = [x for x in traceback.extract_tb(error.__traceback__) if _is_users(x.filename)]
    return f"{frames[-1].filename}:{frames[-1].lineno}, `{frames[-1].line}`" if frames else None
