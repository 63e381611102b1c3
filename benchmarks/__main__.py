"""python -m benchmarks [NAME ...] [--device cuda] [--repeats N]"""

import argparse
import logging
import os
import platform

import torch

from benchmarks import (
    attributes,
    contrastive,
    costs,
    paths,
    ranks,
    sharding,
    steps,
    texts,
    whole_step,
)

BENCHMARKS = [steps.overhead, steps.defaults, steps.models, steps.gan, ranks.ranks, costs.pause]
BENCHMARKS += [costs.importing, costs.growth, costs.late_resume, steps.compiling]
BENCHMARKS += [contrastive.contrastive, sharding.sharded_memory, sharding.sharded_step]
BENCHMARKS += [whole_step.whole_step, paths.paths, paths.scaling, attributes.untouched_attributes]
BENCHMARKS += [texts.uneven_texts]


def main():
    by_name = {benchmark.__name__: benchmark for benchmark in BENCHMARKS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(by_name)}; default: all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--log", default=os.devnull, help="where Treadle's progress lines go")
    options = parser.parse_args()
    if unknown := set(options.names) - set(by_name):
        parser.error(f"unknown benchmark: {', '.join(unknown)}")
    logging.basicConfig(filename=options.log)
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {options.device}")
    for name in options.names or by_name:
        if name == "ranks" and options.device != "cpu" and torch.cuda.device_count() < 2:
            print("\nTwo ranks: left out, since it needs two GPUs")
            continue
        torch.manual_seed(0)
        by_name[name](options)


if __name__ == "__main__":
    main()
