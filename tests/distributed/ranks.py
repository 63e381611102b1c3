"""Runs many cases in one launch, since starting ranks costs more than the cases do."""

import os
import pickle
import traceback
from pathlib import Path

import pytest
import torch

import treadle

FSDP = ("fsdp",) if torch.__version__ >= "2.13" else ()
STRATEGIES = ("ddp", "allreduce", *FSDP)
needs_fsdp = pytest.mark.skipif(not FSDP, reason="needs a later torch")


def _run_cases(cases, folder):
    os.chdir(folder)
    rank = os.environ["RANK"]
    for index, (function, *arguments) in enumerate(cases):
        torch.manual_seed(0)
        try:
            outcome = function(*arguments)
        except (treadle.TreadleError, SystemExit) as error:
            outcome = (
                type(error).__name__.replace("OtherRank", "Treadle"),
                str(error),
                traceback.format_exc(),
            )
        Path(f"outcome-{index}-{rank}").write_bytes(pickle.dumps(outcome))


def run_cases(size, cases, folder):
    """`cases` maps a key to (function, *arguments). Returns each key's outcome on each rank."""
    treadle.launch(_run_cases, size, list(cases.values()), folder)
    return {
        key: [pickle.loads(Path(folder, f"outcome-{index}-{r}").read_bytes()) for r in range(size)]
        for index, key in enumerate(cases)
    }


def strategy_options(strategy, blocks=("Linear",)):
    own = {"blocks": list(blocks)} if strategy == "fsdp" else {}
    return {"strategy": strategy, "distributed": {"timeout": "60 s", **own}}


def whole(model):
    """The weights, gathered if they are sharded."""
    state = model.state_dict().items()
    return {k: (v.full_tensor() if hasattr(v, "full_tensor") else v).clone() for k, v in state}
