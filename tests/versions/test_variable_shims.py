"""What `compat migrate` writes for Variables works on this Flax."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from support import get, line_mesh

import compat
from compat_engine.adapters.flax import leaf_value


class Bounded(nnx.Param):
    def __init__(self, value, **metadata):
        super().__init__(value, **metadata)
        compat.set_metadata(self, low=0.5)


def test_metadata_is_added_and_survives_a_transform():
    variable = Bounded(jnp.zeros(()), unit="m")
    assert compat.jit(lambda v: v + v.low + len(v.unit))(variable) == 1.5
    with pytest.raises(compat.ArgumentError, match="not a dict"):
        compat.set_metadata({}, low=0)


def test_an_annotation_that_is_not_eager_needs_no_mesh():
    init = nnx.with_partitioning(nnx.initializers.ones, (None, "x"), eager_sharding=False)
    layer = nnx.Linear(1, 2, kernel_init=init, rngs=nnx.Rngs(0))
    assert layer(jnp.ones(1)).tolist() == [1, 1]
    assert PartitionSpec(None, "x") in map(
        leaf_value, nnx.get_partition_spec(nnx.state(layer)).values()
    )


def test_the_annotation_is_set_and_read_under_its_old_name():
    layer = nnx.Linear(1, 2, rngs=nnx.Rngs(0))
    compat.set_metadata(layer.kernel, sharding=(None, "x"))
    state = nnx.state(layer)
    assert leaf_value(nnx.get_partition_spec(state)["kernel"]) == PartitionSpec(None, "x")
    assert compat.old_sharding(layer.kernel) == compat.old_sharding(state["kernel"]) == (None, "x")
    assert compat.old_sharding(get(layer.bias)) == get(layer.bias).sharding


def test_a_leaf_is_made_without_its_class_being_called_and_gives_a_variable_of_its_own():
    leaf = compat.state_leaf(Bounded, jnp.ones(2), unit="m", sharding=("x",))
    assert type(leaf) is type(nnx.state([Bounded(0.0)])[0])
    variable = compat.to_variable(leaf)
    assert (type(variable), variable.unit, compat.old_sharding(variable)) == (Bounded, "m", ("x",))
    assert "low" not in variable.get_metadata()
    compat.set_metadata(variable, unit="s")
    assert (leaf.unit, get(variable).tolist()) == ("m", [1, 1])
    with pytest.raises(compat.ArgumentError, match="takes a Variable class"):
        compat.state_leaf(1.0, nnx.Param)
    with pytest.raises(compat.ArgumentError, match="not a float"):
        compat.to_variable(1.0)


@pytest.mark.filterwarnings("ignore:.*with mesh:DeprecationWarning")
def test_a_constraint_holds_where_there_is_a_mesh():
    mesh, tree = line_mesh(), {"a": jnp.ones(4), "b": jnp.ones(4)}
    specs = {"a": PartitionSpec(*mesh.axis_names), "b": None}

    def is_split(**options):
        result = jax.jit(lambda t: compat.with_sharding_constraint(t, specs, **options))(tree)
        return result["a"].sharding.is_equivalent_to(NamedSharding(mesh, specs["a"]), 1)

    assert is_split(mesh=mesh) and not is_split()
    with mesh:
        assert is_split()
