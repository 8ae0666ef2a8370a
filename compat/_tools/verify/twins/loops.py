"""A twin's loops must end, although a nudged number may never meet their condition."""

from typing import Any

import jax
import jax.numpy as jnp

from compat._tools.verify.twins.nudging import is_float

_MOST_STEPS = 1000
"""A twin that is cut short is further from the true run, and the verdict reports that as noise."""


def ends_by_floats(equation: Any) -> bool:
    """Whether any float leads to the condition of a `while`, as none does in a `fori_loop`."""
    test, body = (equation.params[name].jaxpr for name in ("cond_jaxpr", "body_jaxpr"))
    count = len(body.outvars)
    sources = _sources(test, test.outvars)
    deciding = {at for at in range(-count, 0) if id(test.invars[at]) in sources}
    while True:
        sources |= _sources(body, [body.outvars[at] for at in deciding])
        more = {at for at in range(-count, 0) if id(body.invars[at]) in sources}
        if more <= deciding:
            return any(is_float(atom.aval) for atom in sources.values())
        deciding |= more


def _sources(jaxpr: Any, atoms: list[Any]) -> dict[int, Any]:
    found = {id(atom): atom for atom in atoms}
    for equation in reversed(jaxpr.eqns):
        if not found.keys().isdisjoint(map(id, equation.outvars)):
            found |= {id(atom): atom for atom in equation.invars}
    return found


def bounded_while(params: dict[str, Any], *operands: Any) -> list[Any]:
    split = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def run(name: str, given: tuple[Any, ...], carry: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(params[name].jaxpr, params[name].consts, *given, *carry)

    def goes_on(carry: list[Any]) -> Any:
        return jnp.asarray(run("cond_jaxpr", operands[: split[0]], carry)[0])

    def step(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
        steps, carry = state
        new = run("body_jaxpr", operands[split[0] : split[1]], carry)
        if (going := goes_on(carry)).ndim:  # Under `vmap`, each element has a loop of its own.
            masks = (jax.lax.broadcast_in_dim(going, x.shape, range(going.ndim)) for x in carry)
            new = list(map(jax.lax.select, masks, new, carry))
        return steps + 1, new

    def has_more(state: tuple[Any, list[Any]]) -> Any:
        return (state[0] < _MOST_STEPS) & goes_on(state[1]).any()

    return jax.lax.while_loop(has_more, step, (0, list(operands[split[1] :])))[1]
