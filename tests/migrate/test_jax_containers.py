"""NC170 and NC305: a function that can tell how Flax passes lists and dicts is wrapped."""

import pytest

from compat._tools.report import Finding, Site

HEAD = "import compat, functools, jax, optax\nfrom flax import nnx\nnnx.Param\n"
SHIM = "compat.with_jax_containers"
HELPERS = """
def rescale(data):
    data["x"] /= 255
def prepare(data):
    return rescale(data)
def harmless(data):
    return harmless(data["x"])
"""


def is_wrapped(project, body, *options):
    project.write(f"{HEAD}{HELPERS}@nnx.jit\ndef step(model, optimizer, batch):\n    {body}\n")
    text = project.migrate(*(o() for o in options)).text
    return f"@compat.jit\n@{SHIM}\ndef step" in text


@pytest.mark.parametrize(
    "body",
    [
        "batch['x'] = batch['x'] / 255",
        "del batch['x']",
        "return batch.pop('x')",
        "batch.update(x=1)",
        "batch |= other",
        "batch.image = 1",
        "inputs = batch.get('inputs'); inputs[key] += 1",
        "[part.append(1) for part in batch[0]]",
        "prepare(batch['inputs'])",
        "functools.partial(rescale)(batch)",
        "from elsewhere import augment; augment(data=batch)",
        "return jax.numpy.stack(list(batch.values()))",
        "return [batch[key] for key in batch]",
        "metrics = {'loss': 1, 'accuracy': 2}; return 1, metrics",
        "out = {}; out[key] = 1; return out",
        "batch.update(x=jax.lax.stop_gradient(y))",
        "metrics = batch; metrics.update(loss=1)",
        "for augment in [rescale]: augment(batch)",
        "model(batch); run(step, rescale)",
        "list(map(rescale, batch))",
        "batch += extra",
        "return sum(i * x for i, x in enumerate(batch['features']))",
        "return [*batch]",
        "return {'b': 1} | {'a': 2}",
        "return batch",
        "return batch['inputs']",
        "from layers import Norm; return Norm(batch)",
    ],
)
def test_a_function_that_can_tell_is_wrapped(project, body):
    assert is_wrapped(project, body)


@pytest.mark.parametrize(
    "body",
    [
        "return model(batch['x']).sum()",
        "optimizer.update(model, harmless(batch))",
        "model.count.value += 1; model.w[...] = 0",
        "return optax.l2_loss(batch['x'], jax.nn.relu(batch['y']))",
        "return {'accuracy': 1, 'loss': 2}",
        "own = []; own.append(batch)",
        "optimizer.update(batch); batch += 1; return jax.numpy.ones((*batch.shape, len(batch)))",
        "batch = model(batch); return batch",
        "jax.jit(rescale)(batch)",
    ],
)
def test_any_other_is_not(project, body):
    assert not is_wrapped(project, body)


@pytest.mark.parametrize(
    ("body", "other", "expected"),
    [
        ("model(batch)", "class Net:\n  def __call__(self, b): b.pop('x')", True),
        ("model(batch)", "class Net:\n  def __call__(self, b): return b['x'] * 2", False),
        ("batch.scale()", "class Batch:\n  def scale(self): self.x /= 255", True),
        ("import b; b.Inputs(batch)", "class Inputs:\n  def __init__(s, b): b.pop('x')", True),
        ("import b; b.Inputs(batch)", "class Inputs:\n  def __init__(self, b): self.b = b", False),
        ("model.embed(batch)", "class Net:\n  def embed(self, b): b.pop('x')", True),
        ("from b import tidy as t; t(batch)", "def tidy(b): b.clear()", True),
        ("import b; b.tidy(batch)", "def tidy(b): return len(b)", False),
    ],
)
def test_calls_are_followed_into_other_files(project, body, other, expected):
    project.write(other, "b.py")
    assert is_wrapped(project, body) is expected


@pytest.mark.parametrize(
    ("body", "message", "expected"),
    [
        ("from elsewhere import augment; augment(batch)", "", False),
        ("if rare: batch['x'] = 1", "", True),
        ("pass", "Flax's jit drops a write to a plain list or dict", True),
    ],
)
def test_an_audit_settles_what_the_source_leaves_open(project, body, message, expected):
    def audit():
        findings = [Finding(code="NC170", message=message)] if message else []
        site = Site(**project.at("nnx.^jit"), transform="jit", needs="tree", findings=findings)
        return project.audit(sites=[site])

    assert is_wrapped(project, body, audit) is expected


@pytest.mark.parametrize(
    "line",
    [
        "X.jit(<rescale>)",
        "X.jit(fun=<lambda b: b.pop()>, donate_argnums=0)",
        "X.jit(donate_argnums=0)(<rescale>)",
        "X.jit(X.vmap(<rescale>))",
        "functools.partial(X.jit, <rescale>)",
        "X.cond(p, <harmless>, <rescale>, batch)",
        "X.switch(i, [<rescale>, <harmless>], batch)",
        "def compiled(f): return X.jit(<f>)",
        "X.eval_shape(rescale, batch)",
    ],
)
def test_each_form_of_call(project, line):
    old = line.replace("X.", "nnx.").replace("<", "").replace(">", "")
    new = line.replace("X.", "compat.").replace("<", f"{SHIM}(").replace(">", ")")
    assert project.rewrite(f"{HEAD}{HELPERS}{old}\n").text == f"{HEAD}{HELPERS}{new}\n"


def test_a_decorator_keeps_its_layout(project):
    method = "class A:\n  @functools.partial(\n    {}.jit,\n  )  # why\n{}  def f(_, b): b.pop()\n"
    result = project.rewrite(HEAD + method.format("nnx", ""))
    assert result.text == HEAD + method.format("compat", f"  @{SHIM}\n")


def test_a_function_that_is_out_of_sight_is_reported(project):
    result = project.rewrite(f"{HEAD}fast = nnx.jit\n{HELPERS}")
    assert result.notes == ["a.py:4: NC170"]
