"""Times long runs that differ by less than a shared machine's speed drifts.

Each contender has a process of its own. One runs at a time, and they take short turns, so a slow
minute falls on all alike. A contender's time is the sum of its turns. Each round has new processes,
because one can stay some percent slower than its twin for as long as it lives.
"""

import contextlib
import gc
import itertools
import multiprocessing
import time

import torch


class Clock:
    def __init__(self, pipe, device, whole):
        self._pipe, self._device, self._whole = pipe, device, whole
        self.seconds = 0.0

    @contextlib.contextmanager
    def running(self):
        gc.collect()
        self._wait_for_turn()
        yield
        self._stop()

    def pass_turn(self):
        if not self._whole:
            self._stop()
            self._wait_for_turn()

    def _wait_for_turn(self):
        self._pipe.send(None)
        self._pipe.recv()
        self._began = time.perf_counter()

    def _stop(self):
        if self._device.startswith("cuda"):
            torch.cuda.synchronize()
        self.seconds += time.perf_counter() - self._began


def _serve(run, jobs, pipe, device, whole):
    for job in jobs:
        pipe.recv()
        clock = Clock(pipe, device, whole)
        result = run(job, clock)
        pipe.send((clock.seconds, result))
    pipe.recv()  # Exiting takes work, which must not fall in another's last turn.


def _race(pipes):
    waiting, finished = list(pipes), {}
    while waiting:
        pipes[name := waiting.pop(0)].send(None)
        if (outcome := pipes[name].recv()) is None:
            waiting.append(name)
        else:
            finished[name] = outcome
    return finished


@contextlib.contextmanager
def _started(runners, jobs, device, whole):
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    for name, run in runners:
        pipes[name], theirs = context.Pipe()
        arguments = run, jobs, theirs, device, whole
        processes.append(context.Process(target=_serve, args=arguments, daemon=True))
        processes[-1].start()
        theirs.close()  # So that a failure there ends the wait here.
    yield pipes
    for pipe in pipes.values():
        pipe.send(None)
    for process in processes:
        process.join()


def relay(runners, jobs, warm_up, device, whole=False):
    """Each runner's seconds and results, for `runner(job, clock)` after the job `warm_up`."""
    seconds, results = ({name: [] for name in runners} for _ in range(2))
    for job, order in zip(jobs, itertools.cycle(_orders(list(runners.items())))):
        with _started(order, [warm_up, job], device, whole) as pipes:
            _race(pipes)
            for name, (took, result) in _race(pipes).items():
                seconds[name].append(took)
                results[name].append(result)
    return seconds, results


def _orders(entries):
    turned = [entries[n:] + entries[:n] for n in range(len(entries))]
    return [order[::direction] for order in turned for direction in (1, -1)]
