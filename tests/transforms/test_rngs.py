import jax
import numpy as np
import pytest
from flax import nnx
from support import Box, Meter, close, contents, get, refused

import compat


def bits(key):
    return jax.random.key_data(key).tolist()


def make():
    return Box(rngs=nnx.Rngs(noise=0, params=1), meter=Meter())


def draw(m):
    return jax.random.key_data(m.rngs.noise())


def after_one_draw():
    """A twin that has drawn one noise key, and that key."""
    twin = make()
    return twin, twin.rngs.noise()


def mapped(model, f=draw):
    return compat.vmap(f, in_axes=(compat.prefix(model, {"noise": 0, ...: None}),))


def test_legacy_statement_and_restore():
    model, (twin, key) = make(), after_one_draw()
    backups = compat.split_rngs(model, splits=(2, 3), only="noise")
    assert bits(get(model.rngs.noise.key)) == bits(jax.random.split(key, (2, 3)))
    assert get(model.rngs.noise.count).shape == (2, 3)
    compat.restore_rngs(backups)
    assert contents(model) == contents(twin)


def test_legacy_block():
    model, (twin, key) = make(), after_one_draw()
    with compat.split_rngs(model, splits=1, only="noise", squeeze=True):
        assert bits(get(model.rngs.noise.key)) == bits(jax.random.split(key, 1)[0])
    assert contents(model) == contents(twin)


def test_other_modes_return_a_new_node_and_advance_the_old(narrow_mode):
    model, (twin, key) = make(), after_one_draw()
    split = compat.split_rngs(model, splits=3, only="noise")
    assert type(split) is Box and split is not model
    assert bits(get(split.rngs.noise.key)) == bits(jax.random.split(key, 3))
    assert contents(model) == contents(twin)
    with pytest.raises(compat.ArgumentError, match="new node"):
        compat.restore_rngs(split)


@pytest.mark.parametrize(
    "decorator",
    [
        lambda: compat.split_rngs(splits=3, only="noise"),
        lambda: compat.fork_rngs(split={"noise": 3}),
        lambda: compat.with_rngs(split={"noise": 3}),
    ],
    ids=["split", "fork", "with"],
)
def test_decorator_gives_each_member_its_key_and_keeps_writes(mode, decorator):
    model, twin = make(), make()
    split = decorator()(mapped(model, lambda m: (m.meter(1.0), draw(m))[1]))
    for f in (split, compat.jit(split)):
        twin.meter(1.0)
        keys = jax.random.split(twin.rngs.noise(), 3)
        assert f(model).tolist() == [bits(jax.random.fold_in(key, 0)) for key in keys]
    assert contents(model) == contents(twin)


def test_exception_undoes_the_split(mode):
    @compat.split_rngs(splits=3)
    def broken(m):
        raise KeyError

    model = make()
    with refused(model, error=KeyError):
        broken(model)


def test_ensemble_built_from_split_rngs(mode):
    @compat.split_rngs(splits=2)
    @compat.vmap
    def build(rngs):
        return Meter(jax.random.uniform(rngs.params()))

    keys = jax.random.split(nnx.Rngs(0).default(), 2)
    want = [jax.random.uniform(jax.random.fold_in(key, 0)) for key in keys]
    close(get(build(nnx.Rngs(0)).w), want)


def test_fork(mode):
    model, (_, key) = make(), after_one_draw()
    result = compat.fork_rngs(model)
    forked = model if mode == "legacy" else result
    assert bits(get(forked.rngs.noise.key)) == bits(key)


def test_with_rngs_returns_a_new_node_in_every_mode(mode):
    model, twin = make(), make()
    new = compat.with_rngs(model, broadcast={"noise": 2}, fork="params")
    assert bits(get(new.rngs.noise.key)) == [bits(twin.rngs.noise())] * 2
    assert bits(get(new.rngs.params.key)) == bits(twin.rngs.params())
    assert contents(model) == contents(twin)
    with refused(model, error=compat.ArgumentError, match="multiple"):
        compat.with_rngs(model, split={"noise": 2}, fork="noise")


def test_reseed_makes_draws_repeat(mode):
    model, draws = make(), []
    for seed in (5, 5, 6):
        compat.reseed(model, noise=seed)
        draws.append(draw(model).tolist())
    assert draws[0] == draws[1] != draws[2]
    assert contents(model.rngs.params) == contents(make().rngs.params)


def test_reseed_of_a_split_stream_needs_a_policy():
    model = make()
    compat.split_rngs(model, splits=3, only="params")
    with refused(model, error=compat.ArgumentError, match="match_shape"):
        compat.reseed(model, noise=1, params=2)
    compat.reseed(model, params=2, policy="match_shape")
    assert len(np.unique(bits(get(model.rngs.params.key)), axis=0)) == 3


def test_backup_keys(mode):
    model = make()
    backups = compat.backup_keys(model)
    compat.reseed(model, noise=9)
    compat.restore_rngs(backups)
    assert contents(model) == contents(make())


def test_splitting_a_captured_model_is_refused(mode):
    model = make()
    with refused(model, error=compat.CapturedWriteError, match="argument"):
        compat.jit(lambda: compat.split_rngs(model, splits=2) and None)()


def test_shared_stream_is_split_once(graph_mode):
    rngs = nnx.Rngs(0)
    shapes = compat.split_rngs(splits=3)(lambda a, b: get(b.rngs.default.key).shape)
    assert shapes(Box(rngs=rngs), Box(rngs=rngs)) == (3,)
    assert get(rngs.default.count) == 1


def test_a_stream_is_drawn_from_in_its_own_way():
    class Skipping(nnx.RngStream):
        def __call__(self):
            super().__call__()
            return jax.random.fold_in(super().__call__(), 7)

    rngs, twin = nnx.Rngs(0), nnx.Rngs(0)
    for each in (rngs, twin):
        object.__setattr__(each.default, "__class__", Skipping)
    split = compat.split_rngs(rngs, splits=2, graph=False)
    assert bits(get(split.default.key)) == bits(jax.random.split(twin.default(), 2))
    assert contents(rngs) == contents(twin)
