import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec as P
from support import Box, close, get, refused

import compat
from compat_engine.adapters.jax_adapter import use_mesh

# Newer releases of Flax warn about the older spellings.
pytestmark = pytest.mark.filterwarnings("ignore:.*sharding.*:DeprecationWarning:flax")

SPELLINGS = ["sharding", "sharding_names", "out_sharding"]
LAYERS = {nnx.PARTITION_NAME: "layers"}
FILLS = jnp.arange(4.0)


def annotation(variable):
    items = variable.get_metadata()
    (found,) = (items[key] for key in SPELLINGS if key in items)
    return tuple(found)


def layer(fill, spelling="sharding", names=(None, "model")):
    return Box(w=nnx.Param(jnp.full((2, 2), fill), eager_sharding=False, **{spelling: names}))


def mapped(name, function, axis=0, **options):
    return getattr(compat, name)(function, in_axes=(0,), out_axes=axis, **options)


@pytest.mark.parametrize("name", ["vmap", "scan"])
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(("metadata", "entry"), [({}, None), (LAYERS, "layers")])
def test_an_annotation_has_one_entry_for_each_axis(mode, name, spelling, metadata, entry):
    inside = []

    def read(model):
        inside.append(annotation(model.w))
        return get(model.w).mean()

    stack = mapped(name, lambda fill: layer(fill, spelling), transform_metadata=metadata)(FILLS)
    assert annotation(stack.w) == (entry, None, "model")
    close(mapped(name, read, transform_metadata=metadata)(stack), FILLS)
    assert inside == [(None, "model")]
    assert annotation(stack.w) == (entry, None, "model")


@pytest.mark.parametrize("name", ["vmap", "scan"])
def test_the_entry_goes_where_the_axis_goes(mode, name):
    stack = mapped(name, layer, axis=-1, transform_metadata=LAYERS)(FILLS)
    assert (get(stack.w).shape, annotation(stack.w)) == ((2, 2, 4), (None, "model", "layers"))


def test_an_annotation_that_already_counts_the_axis_is_kept(mode):
    names = ("layers", None, "model")
    assert annotation(compat.vmap(lambda fill: layer(fill, names=names))(FILLS).w) == names


@pytest.mark.parametrize("name", ["vmap", "scan"])
def test_the_transform_metadata_transform_names_the_axis(mode, name):
    stack = mapped(name, compat.transform_metadata(layer, partition="layers"))(FILLS)
    assert annotation(stack.w) == ("layers", None, "model")


def test_another_name_for_the_axis_is_refused(mode):
    stack = compat.vmap(layer, transform_metadata=LAYERS)(FILLS)
    with refused(stack, error=compat.PrefixError, match="'layers'"):
        compat.vmap(lambda m: get(m.w), transform_metadata={nnx.PARTITION_NAME: "heads"})(stack)


def annotated(spelling="sharding", **metadata):
    return Box(
        w=nnx.Param(jnp.ones((2, 2)), **{spelling: (None, "model")}, **metadata),
        b=nnx.Param(jnp.ones(2)),
    )


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_eval_shape_reports_the_annotated_sharding(mode, mesh, spelling):
    with use_mesh(mesh):
        abstract = compat.eval_shape(lambda: annotated(spelling))
    assert get(abstract.w).sharding.spec == P(None, "model")
    assert get(abstract.w).sharding.mesh.shape == mesh.shape


def test_eval_shape_reports_the_stacked_axis(mode, mesh):
    create = compat.vmap(layer, transform_metadata={nnx.PARTITION_NAME: "data"})
    with use_mesh(mesh):
        assert get(compat.eval_shape(create, FILLS).w).sharding.spec == P("data", None, "model")


@pytest.mark.parametrize("kind", ["mesh", "explicit_mesh"])
def test_an_abstract_model_says_where_to_load_each_array(mode, kind, request):
    mesh = request.getfixturevalue(kind)
    is_eager = kind == "mesh"  # the Variables of Flax 0.12.0 cannot shard on explicit axes
    graphdef, abstract = compat.get_abstract_model(lambda: annotated(eager_sharding=is_eager), mesh)
    loaded = jax.tree.map(lambda a: jax.device_put(jnp.ones(a.shape), a.sharding), abstract)
    model = compat.merge(graphdef, loaded)
    assert get(model.w).sharding == NamedSharding(mesh, P(None, "model"))
    assert get(model.b).sharding.is_equivalent_to(NamedSharding(mesh, P()), 1)


@pytest.mark.parametrize(
    ("extra", "names"), [({}, (None, "model")), ({"optimizer_sharding": ("data",)}, ("data",))]
)
def test_optimizer_state_inherits_the_annotation(mesh, extra, names):
    def create():
        model = Box(w=nnx.Param(jnp.ones((2, 2)), sharding=(None, "model"), **extra))
        return compat.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    _, abstract = compat.get_abstract_model(create, mesh)
    moment = abstract["opt_state"][0]["mu"]["w"]
    assert annotation(moment) == names
    assert get(moment).sharding.is_equivalent_to(NamedSharding(mesh, P(*names)), 2)


@pytest.mark.parametrize("partition", ["layers", None])
def test_the_name_goes_to_the_given_index_whatever_the_rank(partition):
    def make():
        return Box(w=nnx.Param(jnp.array(0), eager_sharding=False, sharding=("a", "b")))

    made = compat.transform_metadata(make, out_axes=1, partition=partition)()
    assert annotation(made.w) == ("a", partition, "b")


def test_eval_shape_keeps_the_sharding_that_the_trace_shows(explicit_mesh):
    def create(scale):
        return nnx.Param(scale * jnp.ones(4), sharding=(None,))

    with use_mesh(explicit_mesh):
        scales = jax.device_put(jnp.ones(2), NamedSharding(explicit_mesh, P("data")))
        # Under `jit`, since on Flax 0.12.1 and 0.12.2 an eager `jax.vmap` gathers the array.
        expected = jax.jit(jax.vmap(lambda scale: get(create(scale))))(scales).sharding
        assert expected.spec == P("data", None)
        assert get(compat.eval_shape(compat.vmap(create), scales)).sharding == expected


def test_zero_tangents_have_the_sharding_of_their_primals(explicit_mesh):
    total = compat.custom_vjp(lambda m: get(m.w).sum())
    total.defvjp(lambda m: (total(m), None), lambda _, g: (jax.tree.map(g[1].__add__, g[0][0]),))
    with use_mesh(explicit_mesh):
        model = Box(w=nnx.Param(jax.device_put(FILLS, NamedSharding(explicit_mesh, P("data")))))
        close(get(compat.jit(compat.grad(total))(model)["w"]), jnp.ones(4))
        slope = compat.jit(lambda m: compat.jvp(lambda m, x: get(m.w) * x, (m, 1.0), (None, 1.0)))
        close(slope(model)[1], FILLS)
