import pytest

HEAD = "from flax import nnx\n"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("nnx.Scan(a, b)", "[will fail] from Flax 0.10.6, Scan is gone"),
        ("def f(x: nnx.ForkStates): ...", "ForkStates is gone"),
        ("from flax.nnx import fork as branch", "fork is gone"),
        ("from flax.nnx import with_sharding_constraint", "with_sharding_constraint is gone"),
        ("from flax.nnx.object import ObjectState", "the module flax.nnx.object is gone"),
        ("import flax.nnx.transforms.deprecated", "transforms.deprecated is gone"),
        ("nnx.Param(x, get_value_hooks=f)", "[changes numbers] from Flax 0.10.3, Param(get_value"),
        ("nnx.LayerNorm(2, dtype=half, rngs=r)", "LayerNorm(dtype=) casts"),
        ("nnx.bridge.ToNNX(m)", "ToNNX draws other keys"),
        ("nnx.MultiHeadAttention(1, 2, 3, 4, 5)", "takes num_kv_heads as its fifth"),
        ("nnx.dot_product_attention(q, k, v, precision=p)", "(precision=) does not use that"),
        ("self.rngs.normal()", "rngs.normal is a sampler"),
        ("net = nnx.Sequential(a, b); net(x, train=True)", "Sequential(train=) passes that"),
        ("saved.to_pure_dict()", "[advice] from Flax 0.10.4, .to_pure_dict is deprecated"),
    ],
)
def test_a_change_is_reported_on_its_line(project, line, expected):
    result = project.rewrite(f"{HEAD}{line}\n", "--select=NC208")
    assert (result.status, result.notes) == (0, ["a.py:2: NC208"])
    assert expected in result.out


@pytest.mark.parametrize(
    "line",
    [
        "nnx.Param(x, tag='a'); nnx.LayerNorm(2, rngs=r); nnx.PReLU(0.1)",
        "dict(saved.flat_state()); nnx.to_pure_dict(saved); rngs.fork(); nnx.Rngs.fork",
        "nnx.RMSNorm(2, dtype=jnp.float32); nnx.Linear(1, 1, dot_general=None)",
        "def f(x: nnx.LoRA): ...",
        "rngs.normal((2,)); rngs.normal(shape=s); rngs.keys()",
        "net = nnx.Sequential(a, b); net(x, rngs=r)",
        "rngs = nnx.Rngs(0, normal=1); rngs.normal()",
        "from .nnx import Scan; Scan()",
        "class Tree:\n  def iter_children(self): return self.iter_children()",
        "nnx.Scan  # compat: ignore",
    ],
)
def test_what_only_looks_alike_is_not(project, line):
    assert project.rewrite(f"{HEAD}{line}\n", "--select=NC208").notes == []


@pytest.mark.parametrize(("release", "lines"), [("0.10.2", [2, 3]), ("0.10.7", [3])])
def test_a_change_that_the_code_already_has_is_left_out(project, release, lines):
    result = project.rewrite(f"{HEAD}nnx.LoRA(1, 1, 1)\nnnx.Jit\n", f"--from-flax={release}")
    assert result.notes == [f"a.py:{line}: NC208" for line in lines]


@pytest.mark.parametrize(
    "line",
    [
        "nnx.Linear(1, 1, use_bias=False)",
        "rngs.keys()",
        "layer.kernel_init(key, shape)",
        "metrics.update(mask=m)",
        "self.norm = nnx.BatchNorm(1); loss = self.norm.mean",
    ],
)
def test_what_newer_code_spells_alike_is_reported_for_an_older_flax(project, line):
    assert project.rewrite(f"{HEAD}{line}\n").notes == []
    assert project.migrate("--from-flax=0.10.2").notes == ["a.py:2: NC208"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("nnx.spmd.with_sharding_constraint(x, s)", "compat.with_sharding_constraint(x, s)"),
        ("nnx.PReLU(0.1, (half))", "nnx.PReLU(0.1, param_dtype=(half))"),
        ("nnx.RNN(cell, True)", "nnx.RNN(cell, time_major=True)"),
        ("make().flat_state().items()", "dict(make().flat_state()).items()"),
        ("from flax.nnx.object import Object", "from flax.nnx import Object"),
        (
            "nnx.MultiHeadAttention(1, 2, 3, 4, 5, decode=d)",
            "nnx.MultiHeadAttention(1, 2, 3, 4, in_kv_features=5, decode=d)",
        ),
        (
            "from flax.nnx import Param, with_sharding_constraint as hold\nhold(x, Param)",
            "from flax.nnx import Param\ncompat.with_sharding_constraint(x, Param)",
        ),
    ],
)
def test_an_exact_equivalent_is_written(project, old, new):
    head = f"import compat\n{HEAD}nnx.Module\n"
    result = project.rewrite(f"{head}{old}\n", "--select=NC208", "--from-flax=0.10.2")
    assert (result.text, result.notes) == (f"{head}{new}\n", [])


def test_an_initializer_that_is_not_a_flax_layers_is_not_reported(project):
    lines = "config.kernel_init; self.bias_init = f; self.bias_init()\n"
    lines += "class Mine(Base):\n  def f(self): self.scale_init\n"
    assert project.rewrite(HEAD + lines, "--from-flax=0.10.7").notes == []


def test_a_line_has_each_finding_once(project):
    assert project.rewrite(f"{HEAD}a.iter_children(), b.iter_children()\n").notes == [
        "a.py:2: NC208"
    ]


def test_a_carry_without_rngs_is_said_to_fail_if_the_cell_is_not_rewritten(project):
    text = f"{HEAD}cell = nnx.GRUCell(1, 1, rngs=r)\ncell.initialize_carry(shape)\n"
    assert "a.py:3: NC207 [will fail]" in project.rewrite(text).out
    assert project.migrate("--from-flax=0.10.7").notes == []
