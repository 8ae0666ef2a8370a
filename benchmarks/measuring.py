"""Timing peers side by side."""

import gc
import statistics
import time
import tracemalloc

import jax


def _seconds(call, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        jax.block_until_ready(call())
    return (time.perf_counter() - start) / repeats


def interleaved(calls, rounds, burst=0.02):
    """The median seconds per call. In each round every peer runs for about `burst` seconds."""
    repeats = {}
    for name, call in calls.items():
        _seconds(call, 3)  # weak types settle after the first step, which compiles once more
        repeats[name] = max(1, round(burst / _seconds(call, 1)))
    samples = {name: [] for name in calls}
    gc.collect()
    gc.freeze()  # or each peer would pay for scanning the models of the others
    for _ in range(rounds):
        for name, call in calls.items():
            samples[name].append(_seconds(call, repeats[name]))
    gc.unfreeze()
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_bytes(call):
    """The most memory that Python objects took during one call, beyond what they took before."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
