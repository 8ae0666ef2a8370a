"""What the audit records on Flax 0.10 for the move to later releases."""

import jax
import pytest
from flax import nnx

import compat

pytestmark = pytest.mark.usefixtures("old_flax")


def uses(optimizer):
    return [(use["line"], use["kind"], use["model_names"]) for use in optimizer["uses"]]


def test_an_optimizers_model_is_named_at_each_use_and_is_no_alias(shell):
    result = shell.audit("""
        @nnx.jit
        def step(opt, net):
            opt.update(nnx.state(net))
        class Trainer:
            def __init__(self):
                self.net = Gain()
                self.opt = nnx.Optimizer(self.net, optax.sgd(1.0))
            def fit(self):
                step(self.opt, self.net)
                return self.opt.model
        Trainer().fit()
    """)
    (optimizer,) = result.report["optimizers"]
    assert (optimizer["line"], optimizer["subclass"]) == (8, None)
    assert uses(optimizer) == [(4, "update", ["net"]), (11, "model", ["self.net"])]
    assert result.verdicts == [(2, "jit", "tree")]
    assert [place["line"] for place in result.report["sites"][0]["optimizers"]] == [8]


def test_a_name_must_be_the_model_on_every_visit(shell):
    report = shell.audit("""
        first = Gain()
        for model in (first, Gain()):
            optimizer = nnx.Optimizer(model, optax.sgd(1.0))
            optimizer.update(nnx.state(model))
    """).report
    assert uses(report["optimizers"][0]) == [(5, "update", ["model"])]


def test_an_optimizer_that_carries_its_model_is_recorded(shell):
    result = shell.audit("""
        class TrainState(nnx.Optimizer):
            def __init__(self, model):
                super().__init__(model, optax.sgd(1.0))
        state = TrainState(Tied())
        nnx.jit(lambda state: 1)(state)
    """)
    (optimizer,) = result.report["optimizers"]
    assert (optimizer["line"], optimizer["subclass"]) == (5, "TrainState")
    assert uses(optimizer) == [(6, "carrier", [])]
    assert result.verdicts == [(6, "jit", "shared", "NC101")]


def test_an_optimizer_made_in_a_transform_is_tied_to_it(shell):
    result = shell.audit("""
        @nnx.jit
        def create():
            model = Gain()
            return model, nnx.Optimizer(model, optax.sgd(1.0))
        create()
    """)
    assert result.verdicts == [(2, "jit", "tree")]
    assert [place["line"] for place in result.report["sites"][0]["optimizers"]] == [5]


def test_a_returned_optimizer_returns_the_model_that_it_was_given(shell):
    result = shell.audit("""
        nnx.jit(lambda model: nnx.Optimizer(model, optax.sgd(1.0)))(Gain())
    """)
    assert result.verdicts == [(2, "jit", "legacy", "NC110")]


def test_the_model_of_an_old_optimizer_of_ours_is_an_alias(shell):
    result = shell.audit("""
        model = Gain()
        compat.jit(lambda m, o: None)(model, compat.OldOptimizer(model, optax.sgd(1.0)))
    """)
    assert result.verdicts == [(3, "jit", "shared", "NC103")]


def test_plain_containers_are_found_however_they_are_filled(shell):
    report = shell.audit("""
        class Model(nnx.Module):
            def __init__(self):
                self.sizes, self.unused = [1, 2], None
                self.layers = []
                self.layers.append(Gain())
                self.named = {"a": Gain()}
                self.pair = (Gain(), Gain())
                self.cache = None
                self.late = []
                self.own = nnx.Sequential(Gain())
        model = Model()
        model.cache = Tally(X)
        model.late.append(Gain())
        nnx.state(model)
        model.act = nnx.relu
        model.act = Gain()
        model.act = Gain()
    """).report
    assert [(c["line"], c["attribute"], c["kind"]) for c in report["containers"]] == [
        (5, "layers", "list"),
        (7, "named", "dict"),
        (8, "pair", "other"),
        (9, "cache", "other"),
        (10, "late", "list"),
        (17, "act", "other"),
    ]
    assert [f["code"] for f in report["graph_calls"][0]["findings"]] == ["NC203"]


def test_layers_that_keep_the_callers_rngs_are_found(shell):
    report = shell.audit("""
        nnx.Linear(1, 1, rngs=nnx.Rngs(0)), nnx.Dropout(0.5)
        nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    """).report
    assert [(r["line"], r["class_name"]) for r in report["rng_layers"]] == [(3, "Dropout")]


def test_layers_are_found_however_they_are_made(shell):
    report = shell.audit("""
        import compat
        class Own(nnx.Dropout): pass
        Own(0.5, rngs=nnx.Rngs(0)), compat.with_old_rngs(nnx.Dropout)(0.5, rngs=nnx.Rngs(0))
        nnx.RNN(None)
        nnx.Dropout(0.5, (), False, "dropout", nnx.Rngs(0))
        exec("nnx.Dropout(0.5, rngs=nnx.Rngs(0))", {"nnx": nnx, "__name__": "library"})
    """).report
    found = [(r["line"], r["class_name"]) for r in report["rng_layers"]]
    assert found == [(5, "RNN"), (6, "Dropout"), (7, "Dropout in library")]


def test_the_remedy_for_reseed_gives_the_old_random_numbers():
    old, new = nnx.Rngs(dropout=0), nnx.Rngs(dropout=0)
    nnx.reseed(old, dropout=1)
    compat.reseed(new, dropout=1, policy=lambda *_: jax.random.key(1))
    assert old.dropout() == new.dropout()


def test_a_dataclass_field_is_found_where_it_is_declared(shell, old_flax):
    shell.write(
        """
        import dataclasses
        @dataclasses.dataclass
        class Base(nnx.Module):
            widths: list
            parts: list
    """,
        "base.py",
    )
    report = shell.audit("""
        from base import Base
        class Net(Base): ...
        Net([1], [Gain()])
    """).report
    found = [
        (record["file"], record["line"], record["attribute"]) for record in report["containers"]
    ]
    assert found == [("base.py", 6, "parts")]
