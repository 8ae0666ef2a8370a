"""Timing peers side by side."""

import contextlib
import dataclasses
import gc
import math
import statistics
import time
import tracemalloc
from collections.abc import Callable

import jax


def _seconds(call, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        jax.block_until_ready(call())
    return (time.perf_counter() - start) / repeats


@contextlib.contextmanager
def _only_young_collections():
    """A full collection would make whichever peer it hits pay for the objects of all."""
    thresholds = gc.get_threshold()
    gc.collect()
    gc.freeze()
    gc.set_threshold(*thresholds[:2], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()


def interleaved(calls, rounds, burst=0.01):
    """Seconds per call. In each round every peer runs for about `burst` seconds.

    A machine's speed drifts. So the first peer runs before and after each of the others, and a
    figure is the median of those ratios times the first peer's median.
    """
    repeats = {}
    for name, call in calls.items():
        _seconds(call, 6)  # weak types settle after the first step, and plans after a few
        repeats[name] = max(1, round(burst / _seconds(call, 3)))

    def sample(name):
        _seconds(calls[name], 1)  # the last peer has filled the caches, and may have left a hook on
        return _seconds(calls[name], repeats[name])

    first, *others = calls
    with _only_young_collections():
        firsts, ratios = [sample(first)], {name: [] for name in others}
        for name in others * rounds:
            seconds = sample(name)
            firsts.append(sample(first))
            ratios[name].append(seconds / statistics.mean(firsts[-2:]))
    base = statistics.median(firsts)
    return {first: base} | {name: base * statistics.median(each) for name, each in ratios.items()}


@dataclasses.dataclass
class Timer:
    rounds: int
    is_wanted: Callable[[str], bool] = lambda peer: True

    def __call__(self, calls, most_rounds=math.inf):
        wanted = {peer: call for peer, call in calls.items() if self.is_wanted(peer)}
        return interleaved(wanted, min(self.rounds, most_rounds))


def peak_bytes(call):
    """The most memory that Python objects took during one call, beyond what they took before."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
