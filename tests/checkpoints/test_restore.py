import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from support import Box, Gain, Tally, Tied, contents, get, needs_refs, put, refused

import compat

ADAM = optax.adam(0.1)
Pair = collections.namedtuple("Pair", "left right")


def zoo(seed):
    rngs = nnx.Rngs(seed, noise=seed + 1)
    number = float(seed + 1)
    model = Box(
        layers=compat.List([nnx.Linear(2, 2, rngs=rngs) for _ in range(11)]),
        table=compat.Dict({3: Gain(number), 30: Gain(-number)}),
        half=nnx.Param(jnp.full(2, number, jnp.bfloat16)),
        pair=Tally(Pair(jnp.full(1, seed), {"deep": jnp.full((), number)})),
        host=Tally(np.full(2, number, np.float64)),
        empty=Tally(jnp.zeros((0, 3))),
        count=Tally(seed),
        wide_key=Tally(jax.random.key(seed, impl="rbg")),
        rngs=rngs,
    )
    optimizer = compat.Optimizer(model.layers, ADAM, wrt=nnx.Param)
    put(optimizer.step, get(optimizer.step) + seed)
    return {
        "model": model,
        "optimizer": optimizer,
        "epoch": seed,
        "best": [number, seed > 1, 1j * seed],
    }


@pytest.fixture(params=["directory", "state"])
def stored(request, tmp_path):
    def store(node):
        if request.param == "state":
            return compat.state(node, graph=True)
        compat.save(tmp_path / "saved", node)
        return tmp_path / "saved"

    return store


def test_all_that_is_saved_comes_back(tmp_path, mode):
    saved, target = zoo(5), zoo(0)
    compat.save(tmp_path / "a", saved)
    weight = target["model"].half
    report = compat.restore(tmp_path / "a", target)
    assert contents(target) == contents(saved)
    assert str(report) == f"Restored {report.restored} arrays."
    model = target["model"]
    assert model.half is weight and get(weight).dtype == jnp.bfloat16
    assert type(get(model.pair)) is Pair and get(model.host).dtype == np.float64
    assert [type(x) for x in (target["epoch"], *target["best"])] == [int, float, bool, complex]
    assert model.rngs.noise() == saved["model"].rngs.noise()


def test_a_restored_model_is_not_traced_again(stored, mode):
    traces = []
    step = compat.jit(lambda model: traces.append(None))
    model = Box(weak=Gain(2.0), linear=nnx.Linear(2, 2, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0))
    step(model)
    compat.restore(stored(model), model)
    step(model)
    assert len(traces) == 1


def test_an_abstract_target_is_filled(stored, mode):
    def build():
        model = Box(linear=nnx.Linear(2, 2, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(4))
        return compat.List([model, compat.Optimizer(model, ADAM, wrt=nnx.Param)])

    target = compat.eval_shape(build)
    compat.restore(stored(build()), target)
    assert contents(target) == contents(build())


def test_stock_orbax_reads_it(tmp_path):
    model = Box(gain=Gain(jnp.ones(2)), rngs=nnx.Rngs(7))
    compat.save(tmp_path / "a", model)
    with ocp.StandardCheckpointer() as checkpointer:
        read = checkpointer.restore(tmp_path / "a")
    stream = {"count": {"value": 0}, "key": {"value": [0, 7]}}
    assert contents(read) == {"gain": {"w": {"value": [1, 1]}}, "rngs": {"default": stream}}


@pytest.mark.parametrize(
    "source",
    [
        {"layers": {0: {"w": 5.0}}},
        {"layers": {"0": {"w": {"value": np.float32(5)}}}},
        {("layers", 0, "w"): 5.0},
        compat.flatten(Box(layers=compat.List([Gain(5.0)])))[1],
        {"layers": [{"w": jnp.array(5.0)}]},
        {"layers": {0: {"w": nnx.Param(jnp.array(5.0))}}},
    ],
)
def test_each_spelling_of_a_path_fits(source):
    model = Box(layers=compat.List([Gain()]))
    compat.restore(source, model)
    assert get(model.layers[0].w) == 5


@pytest.mark.parametrize("at", ["a/0", "/a/0/", ("a", 0), ["a", "0"]])
def test_at_picks_a_subtree(stored, at):
    target = Gain(0.0)
    compat.restore(stored(Box(a=compat.List([Gain(3.0), Gain(4.0)]), b=Gain())), target, at=at)
    assert get(target.w) == 3


def test_a_wrong_at_lists_the_choices(stored):
    source, target = stored(Box(encoder=Gain(), decoder=Gain())), Gain()
    with refused(target, match="nothing at `encodr`. It has: decoder, encoder"):
        compat.restore(source, target, at="encodr")
    with refused(target, match='Did you mean `at="decoder"`'):
        compat.restore(source, target)


def misfit():
    saved = Box(same=Gain(1.0), extra=Gain(), shape=Gain(jnp.ones(2)), dtype=Gain(jnp.ones(1, int)))
    return saved, Box(same=Gain(), new=Gain(), shape=Gain(jnp.ones(3)), dtype=Gain(jnp.ones(1)))


def test_all_that_does_not_fit_is_listed(stored, mode):
    saved, target = misfit()
    with refused(target, error=compat.CheckpointError) as caught:
        compat.restore(stored(saved), target)
    assert str(caught.value).splitlines()[1:-1] == [
        "Missing from the source:",
        "  new/w",
        "Not in the target:",
        "  extra/w",
        "Mismatched:",
        "  dtype/w: int32[1] in the source, float32[1] in the target",
        "  shape/w: float32[2] in the source, float32[3] in the target",
    ]


def test_what_fits_is_restored_if_not_strict(stored):
    (saved, target), (_, expected) = misfit(), misfit()
    report = compat.restore(stored(saved), target, strict=False)
    put(expected.same.w, 1.0)
    assert contents(target) == contents(expected)
    assert (report.restored, report.missing, report.extra) == (1, ["new/w"], ["extra/w"])
    assert list(report.mismatched) == ["dtype/w", "shape/w"]


def test_tied_weights_stay_tied(stored, mode):
    target = Tied(0.0)
    compat.restore(stored(Tied(5.0)), target)
    assert target.a.w is target.b.w and get(target.a.w) == 5


def test_two_weights_are_tied_only_if_they_are_equal():
    target = Tied(0.0)
    compat.restore({"b": {"w": 1.0}}, target)
    assert get(target.a.w) == 1
    compat.restore({"a": {"w": 2.0}, "b": {"w": 2.0}}, target)
    assert get(target.a.w) == 2
    with refused(target, match="a/w: it is tied, but a/w and b/w differ"):
        compat.restore({"a": {"w": 3.0}, "b": {"w": 4.0}}, target)


def test_the_target_shares_no_memory_with_the_source():
    source = {"a": {"w": np.ones(1024, "f4")}, "b": {"w": jnp.ones(2)}}
    target = Box(a=Gain(jnp.zeros(1024)), b=Gain(jnp.zeros(2)))
    compat.restore(source, target)
    source["a"]["w"][:] = 0
    source["b"]["w"].delete()
    assert get(target.a.w).min() == get(target.b.w).min() == 1


@pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="this JAX has no refs")
def test_a_ref_is_written_into(tmp_path):
    ref = jax.new_ref(jnp.zeros(2))
    compat.save(tmp_path / "a", {"x": jax.new_ref(jnp.ones(2))})
    compat.restore(tmp_path / "a", {"x": ref})
    assert ref[...].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (Gain(), {"w": 1.0}, "`source` is a Gain. Pass a directory"),
        ({"a": Gain()}, {"a": Gain()}, "has a Gain at `a`. Pass its `compat.state`"),
        ({"w": 1.0}, jnp.ones(()), "Pass a module, an optimizer"),
        ([1.0], (jnp.ones(()),), "cannot be replaced in place"),
        ({"w": jax.ShapeDtypeStruct((), "f4")}, Gain(), "abstract at `w`"),
        ({0: 1.0, "0": 2.0}, [0.0], "has `0` twice"),
        ({"w": "text"}, Gain(), "w: no array in the source"),
        ({"w": 2**33}, Gain(1), "the number 8589934592"),
        ({"w": None}, Gain(), "Missing from the source"),
        ({"k": jax.random.key(0, impl="rbg")}, {"k": jax.random.key(0)}, r"uint32\[4\] in the"),
    ],
)
def test_bad_arguments_are_named(source, target, message):
    with refused(target, match=message):
        compat.restore(source, target)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (Box(rate=0.1), "holds no arrays"),
        ({}, "holds no arrays"),
        ({"loader": object(), "model": Gain()}, r"`node\['loader'\]` is a object"),
        ({"losses": [1.0, print]}, r"`node\['losses'\]\[1\]` is a builtin"),
        (Box(v=Tally(object())), "`node.v` is a object"),
        ({"names": np.array(["a"])}, "ndarray of <U1"),
        ({"x": np.ma.masked_array([1.0], [True])}, "MaskedArray"),
        ({"x": np.ones(2, ">f4")}, "of >f4"),
        ({"x": np.zeros(2, "i4,f4")}, "cannot be saved"),
        ({"x": {1: 0, "1": 0}}, "the same name"),
        (compat.eval_shape(Gain), "`node.w` is abstract"),
        ({"a.b": 1, "a": {"b": 2}}, "the same name"),
    ],
)
def test_what_cannot_be_saved_is_named(tmp_path, node, message):
    with pytest.raises(compat.CompatError, match=message):
        compat.save(tmp_path / "a", node)
    assert list(tmp_path.iterdir()) == []


def test_files_are_not_used_inside_a_transform(tmp_path):
    with pytest.raises(compat.ArgumentError, match="inside a transform"):
        compat.jit(lambda model: compat.save(tmp_path / "a", model))(Gain())


def test_the_report_tells_what_is_still_abstract():
    target = compat.eval_shape(lambda: Box(a=Gain(), b=Gain()))
    assert "still abstract" in str(compat.restore({"a": {"w": 1.0}}, target, strict=False))


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_weakly_typed_array_stays_so(stored, shape):
    target = Gain(jnp.zeros(shape, "f4"))
    compat.restore(stored(Gain(jnp.full(shape, 0.5))), target)
    assert target(jnp.ones((), "bfloat16")).dtype == jnp.bfloat16


def test_a_key_of_another_kind_does_not_fit(stored):
    target = Box(key=Tally(jax.random.key(0, impl="rbg")))
    with refused(target, match="unsafe_rbg keys"):
        compat.restore(stored(Box(key=Tally(jax.random.key(1, impl="unsafe_rbg")))), target)


def test_a_restored_array_is_not_tied_to_a_device(stored):
    target = compat.eval_shape(Gain)
    compat.restore(stored(Gain(3.0)), target)
    assert target(jax.device_put(2.0, jax.devices()[-1])) == 6


@needs_refs
def test_an_abstract_target_gets_its_refs(tmp_path):
    def build():
        with nnx.var_defaults(ref=True):
            return {"model": Box(gain=Gain(), rngs=nnx.Rngs(0)), "bare": jax.new_ref(jnp.ones(2))}

    compat.save(tmp_path / "a", build())
    target = compat.eval_shape(build)
    compat.restore(tmp_path / "a", target)

    @jax.jit
    def write(run):
        run["model"].gain.w[...] += 1
        run["bare"][...] += 1

    write(target)
    assert target["model"].gain.w[...] == 3 and target["bare"][...].tolist() == [2, 2]
    plain = compat.eval_shape(Gain)
    compat.restore(tmp_path / "a", plain, at="model/gain")
    assert not isinstance(plain.w.get_raw_value(), jax.Ref)


def test_lists_and_text_that_stock_orbax_saved(tmp_path):
    tree = {"layers": [{"w": jnp.ones(2)}, {"w": jnp.zeros(2)}], "name": "a", "losses": [0.5, 0.25]}
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "a", tree)
    target = {"layers": [Gain(jnp.zeros(2)), Gain(jnp.ones(2))], "name": "", "losses": []}
    compat.restore(tmp_path / "a", target)
    assert [get(layer.w).tolist() for layer in target["layers"]] == [[1, 1], [0, 0]]
    assert (target["name"], target["losses"]) == ("a", [0.5, 0.25])
    compat.restore(tmp_path / "a", target["layers"][0], at="layers/1")
    assert get(target["layers"][0].w).tolist() == [0, 0]
