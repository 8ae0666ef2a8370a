"""On Flax 0.10 the n-th key of a stream is `fold_in(key(seed), n)`, and no layer forks it."""

import functools
import inspect
import pickle

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from flax.nnx.nn import recurrent
from support import close, get, using

import compat

old = compat.with_old_rngs
Dropout, Attention = old(nnx.Dropout), old(nnx.MultiHeadAttention)
RNN, Bidirectional = old(recurrent.RNN), old(recurrent.Bidirectional)
ONES = jnp.ones((1, 2, 16))

# Later releases would rather have `carry_init` at the call.
pytestmark = pytest.mark.filterwarnings("ignore:carry_init is provided")


def key(seed, n):
    return jax.random.fold_in(jax.random.key(seed), n)


def dropped(key):
    return 2.0 * jax.random.bernoulli(key, 0.5, ONES.shape)


def noise(key, shape, dtype=jnp.float32):
    return jax.random.normal(key, shape, dtype)


def counts(node):
    """The number of draws from each stream, by its path."""
    leaves = jax.tree_util.tree_leaves_with_path(compat.state(node, nnx.RngCount, graph=True))
    return {"/".join(str(part.key) for part in path[:-2]): n.tolist() for path, n in leaves}


@pytest.fixture
def flax_can_scan():
    try:
        nnx.scan(lambda x: x, in_axes=0, out_axes=0)(jnp.ones(1))
    except (AttributeError, TypeError):
        pytest.skip("the transforms of this Flax need an older JAX")


class Echo(recurrent.RNNCellBase):
    """A user's cell. Its output is its first carry, drawn from a stream of its choice."""

    num_feature_axes = 1

    def initialize_carry(self, input_shape, rngs=None):
        return noise(rngs.echo(), input_shape)

    def __call__(self, carry, x):
        return carry, carry + x


def test_dropouts_draw_in_turn_from_the_callers_stream(graph_mode):
    rngs = nnx.Rngs(0, dropout=1)
    net = nnx.Sequential(Dropout(0.5, rngs=rngs), Dropout(0.5, (), False, "dropout", rngs))
    close(compat.jit(lambda net: net(ONES))(net), dropped(key(1, 0)) * dropped(key(1, 1)))
    assert counts(net) == {"layers/0/rngs/default": 0, "layers/0/rngs/dropout": 2}


def pickled(value):
    try:
        pickle.dumps(jax.random.key(0))
    except TypeError:
        pytest.skip("this JAX cannot pickle a key")
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize(
    "copy",
    [
        compat.clone,
        lambda x: compat.merge(*compat.split(x)),
        pickled,
    ],
    ids=["clone", "merge", "pickle"],
)
def test_a_copy_goes_on_with_the_same_masks(copy):
    dropout = Dropout(0.5, rngs=nnx.Rngs(1))
    dropout(ONES)
    dropout.eval()
    dropout = copy(dropout)
    close(dropout(ONES), ONES)
    close(compat.view(dropout, deterministic=False)(ONES), dropped(key(1, 1)))
    dropout.train()
    close(dropout(ONES), dropped(key(1, 2)))


def test_layers_stacked_by_vmap_and_run_by_scan(mode):
    keys = jax.random.split(jax.random.key(0), 2)
    stack = compat.vmap(lambda key: Dropout(0.5, rngs=nnx.Rngs(key)))(keys)
    run = compat.scan(lambda x, f: f(x), in_axes=(compat.Carry, 0), out_axes=compat.Carry)
    for n in range(2):
        first, second = (dropped(jax.random.fold_in(key, n)) for key in keys)
        close(run(ONES, stack), first * second)
    assert counts(stack) == {"rngs/default": [2, 2]}


def test_attention_draws_from_the_dropout_stream():
    seen = []

    def attend(query, *_, dropout_rng, **__):
        seen.append(dropout_rng)
        return query

    options = {"decode": False, "deterministic": False, "attention_fn": attend}
    attention = Attention(2, 16, dropout_rate=0.5, rngs=nnx.Rngs(0, dropout=1), **options)
    attention(ONES), compat.clone(attention)(ONES), attention(ONES, rngs=nnx.Rngs(2))
    assert seen == [key(1, 0), key(1, 1), key(2, 0)]
    assert counts(attention) == {"rngs/default": 8, "rngs/dropout": 1}


@pytest.mark.parametrize("options", [{}, {"dropout_rate": 0.5, "keep_rngs": False}])
def test_attention_that_kept_no_rngs_keeps_none(options):
    assert counts(Attention(2, 16, rngs=nnx.Rngs(0), **options)) == {}


@pytest.mark.parametrize(
    ("name", "draws"),
    [("SimpleCell", 3), ("GRUCell", 3), ("OptimizedLSTMCell", 3), ("LSTMCell", 12)],
)
def test_a_cell_draws_its_carry_from_the_rngs_that_made_it(name, draws):
    cls = getattr(recurrent, name)
    cell = old(cls)(2, 2, carry_init=noise, rngs=nnx.Rngs(0, carry=1))
    carries = jax.tree.leaves(cell.initialize_carry((1, 2)))
    close(carries[0], noise(key(1, 0), (1, 2)))
    assert counts(cell) == {"rngs/default": draws, "rngs/carry": len(carries)}
    assert isinstance(cell, cls) and pickle.loads(pickle.dumps(type(cell))) is type(cell)


@pytest.mark.parametrize("time_major", [False, True])
def test_an_rnn_hands_its_rngs_to_the_cell(flax_can_scan, time_major):
    rnn = RNN(Echo(), time_major, rngs=nnx.Rngs(echo=1))
    first = noise(key(1, 0), (2, 16) if time_major else (1, 16))
    close(rnn(ONES), ONES + first)
    close(rnn(ONES, initial_carry=first), ONES + first)
    assert counts(rnn) == {"rngs/echo": 1}


@pytest.mark.skipif(
    "broadcast_rngs" not in inspect.signature(recurrent.RNN.__init__).parameters,
    reason="this Flax has no `broadcast_rngs`",
)
def test_a_broadcast_stream_gives_one_mask_for_each_call(flax_can_scan):
    class Dropping(Echo):
        def __init__(self):
            self.dropout = Dropout(0.5, rngs=nnx.Rngs(dropout=1))

        def __call__(self, carry, x):
            return carry, self.dropout(x)

    rnn = RNN(Dropping(), broadcast_rngs="dropout")
    for n in range(2):
        once = jax.random.fold_in(jax.random.split(key(1, n), 1)[0], 0)
        close(rnn(ONES), ONES * 2.0 * jax.random.bernoulli(once, 0.5, (1, 16)))


def test_both_directions_draw_from_the_rngs_of_a_bidirectional(flax_can_scan):
    both = Bidirectional(RNN(Echo()), RNN(Echo(), rngs=None))
    x = ONES.cumsum(1)
    carries, outputs = both(x, return_carry=True)
    close(carries, [noise(key(0, n), (1, 16)) for n in range(2)])
    close(outputs, jnp.concatenate([x + carry for carry in carries], -1))
    close(both(x, initial_carry=carries), outputs)
    inner = {"backward_rnn/rngs/default": 0, "forward_rnn/rngs/default": 0}
    assert counts(both) == {"rngs/default": 2, **inner}


def test_a_subclass_and_a_partial_keep_the_rngs():
    class Half(Dropout):
        def __init__(self, rngs):
            super().__init__(0.5, rngs=rngs)

    for make in (Half, old(functools.partial(nnx.Dropout, 0.5))):
        rngs = nnx.Rngs(1)
        close(make(rngs=rngs)(ONES), dropped(key(1, 0)))
        assert get(rngs.default.count) == 1


def test_anything_else_is_returned_as_it_is():
    for other in (nnx.Linear, Dropout, Echo, functools.partial(nnx.Linear, 1)):
        assert old(other) is other


@pytest.mark.parametrize("args", [(0.5, ()), (0.5, (), False, "dropout", None, 1)])
def test_surplus_arguments_are_refused(args):
    with pytest.raises(TypeError):
        Dropout(*args, broadcast_dims=())


def test_tree_mode_refuses_layers_that_share_their_rngs():
    rngs = nnx.Rngs(0)
    with using("tree"), pytest.raises(compat.AliasError):
        compat.jit(lambda *_: None)(Dropout(0.5, rngs=rngs), Dropout(0.5, rngs=rngs))
