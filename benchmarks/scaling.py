"""Time and memory to take very deep and very wide models apart, at two sizes ten times apart."""

import argparse
import functools

import jax.numpy as jnp
from flax import nnx
from measuring import interleaved, peak_bytes

from compat_engine.objects.layout import ARGUMENT
from compat_engine.objects.rebuild import rebuild
from compat_engine.plan.planner import Planner

ARRAY = jnp.zeros(())


class Link(nnx.Module):
    def __init__(self, variables, following=None):
        for number in range(variables):
            setattr(self, f"w{number}", nnx.Param(ARRAY))
        self.following = following


def chain(length):
    return functools.reduce(lambda following, _: Link(1, following), range(length), None)


def wide(variables):
    return [Link(10) for _ in range(variables // 10)]


def steps(model):
    def new_planner():
        return Planner(["model"], [ARGUMENT])

    planner = new_planner()
    flat = planner.flatten([model])
    return {
        "walk and plan": lambda: new_planner().flatten([model]) and None,
        "check the plan": lambda: planner.flatten([model]) and None,
        "rebuild": lambda: rebuild(flat.layout, flat.leaves) and None,
    }


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| model | step | ms | ratio | peak MB | ratio |\n|---|---|--:|--:|--:|--:|")
    for make, unit, size in ((chain, "nested modules", 2_000), (wide, "Variables", 100_000)):
        small, large = steps(make(size // 10)), steps(make(size))
        for step in large:
            times = interleaved({"small": small[step], "large": large[step]}, rounds=3)
            less, more = peak_bytes(small[step]), peak_bytes(large[step])
            print(
                f"| {size:,} {unit} | {step} | {times['large'] * 1e3:,.1f} | "
                f"{times['large'] / times['small']:.1f} | {more / 1e6:.2f} | {more / less:.1f} |"
            )


if __name__ == "__main__":
    main()
