"""What a large attribute that no step touches adds to a short fit."""

import statistics
from functools import partial

import torch

from benchmarks.harness import take_turns, timed
from benchmarks.paths import QUIET, batches, mlp
from benchmarks.tasks import Classifier


def untouched_attributes(options):
    data, valid = batches(100), batches(10)

    def fit(attributes, folder):
        trainer = Classifier(mlp(), data, valid, QUIET | {"run_dir": folder, "max_epochs": 5})
        vars(trainer).update(attributes)
        trainer.fit()

    cases = {
        "none": {},
        "a tensor of 1 GB": {"table": torch.ones(2**28)},
        "a private cache of a million entries": {"_cache": dict.fromkeys(range(10**6), 1.0)},
    }
    measures = {name: partial(timed, partial(fit, x), "cpu") for name, x in cases.items()}
    found = take_turns(measures, options.repeats)
    base = found.pop("none")
    print(f"\nAgainst a fit of {1000 * statistics.median(base):.0f} ms, one whose trainer holds")
    for name, seconds in found.items():
        ratio = statistics.median(a / b for a, b in zip(seconds, base, strict=True))
        print(f"{name:40}{ratio:6.2f}")
