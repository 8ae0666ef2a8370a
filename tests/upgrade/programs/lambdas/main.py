"""Transforms that are called, on lambdas and on plain functions."""

import jax
import jax.numpy as jnp
from flax import nnx


class Count(nnx.Variable):
    pass


class Members(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.arange(6.0).reshape(3, 2))
        self.calls = Count(jnp.array(0))

    def __call__(self, x):
        self.calls.value += 1
        return self.w.value @ x * self.calls.value


class Gate(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(2, 2, rngs=rngs)

    def __call__(self, x):
        y = self.linear(x)
        self.sow(nnx.Intermediate, "gate", y.max())
        return y


axes = nnx.StateAxes({nnx.Param: 0, ...: None})
predict = nnx.vmap(lambda members, x: members(x), in_axes=(axes, None))
pair = nnx.jit(lambda model, x: (model, model(x).sum()))


def evaluate(model, x):
    model.eval()
    return model(x).sum()


fast_evaluate = nnx.jit(evaluate)
round_through = nnx.custom_vjp(lambda x: jnp.round(x))
round_through.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (2 * g[1],))


def main():
    members, x = Members(), jnp.ones(2)
    for _ in range(2):
        print(predict(members, x), members.calls.value)
    print(nnx.vmap(lambda m: m(x), in_axes=(nnx.StateAxes({Count: None, ...: 0}),))(members))

    linear = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    linear, total = pair(linear, x)
    print(total, jax.grad(lambda x: round_through(x) ** 2)(1.4))

    norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    print(fast_evaluate(norm, jnp.eye(2) + 1), norm(jnp.eye(2)).sum())

    gate = Gate(nnx.Rngs(1))
    y = nnx.jit(lambda m: m(x))(gate)
    print(y, gate.gate.value[0])

    rngs = nnx.Rngs(noise=2)
    backups = nnx.split_rngs(rngs, splits=2)
    noise = nnx.vmap(lambda rngs: jax.random.normal(rngs.noise()))(rngs)
    nnx.restore_rngs(backups)
    print(noise, jax.random.normal(rngs.noise()))


main()
