"""Calls that would mean something else if only their name changed."""

import pytest

HEAD = "import compat\nfrom flax import nnx\nnnx.Param\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("f, a, b, static_argnums=2", "f, a, b, static_argnums=3"),
        ("f, a, b, donate_argnums=0", "f, a, b, donate_argnums=(0, 1)"),
        ("f, a, b, c, donate_argnums=(0, 2)", "f, a, b, c, donate_argnums=(0, 1, 2, 4)"),
        ("f, static_argnums=[1, -1]", "f, static_argnums=(0, -1)"),
        ("f, a, static_argnums=n", "f, a, static_argnums=n"),
        ("f, *bound", "f, *bound"),
    ],
)
def test_jit_partial_is_renumbered(project, before, after):
    result = project.rewrite(f"{HEAD}nnx.jit_partial({before})\n")
    assert (result.text, result.notes) == (f"{HEAD}compat.jit_partial({after})\n", [])


def test_auto_axes_become_the_others(project):
    project.write(f"{HEAD}nnx.shard_map(f, mesh=self.mesh, auto={{'x'}})\n")
    assert project.migrate(project.audit()).text == (
        f"{HEAD}compat.shard_map(f, mesh=self.mesh, "
        "axis_names={*self.mesh.axis_names}.difference({'x'}), graph=True, graph_updates=True)\n"
    )


@pytest.mark.parametrize(
    ("call", "severity"),
    [
        ("jit_partial(f, a, b, donate_argnums=0, static_argnums=n)", "advice"),
        ("jit_partial(f, *bound, static_argnums=1)", "advice"),
        ("jit_partial(f, a, b, **options)", "advice"),
        ("jit_partial", "advice"),
        ("shard_map(f, **options)", "advice"),
        ("shard_map(f, mesh=make(), auto=axes)", "will fail"),
        ("graph.flatten(model)", "will fail"),
        ("graph.flatten(model, seen)", "will fail"),
    ],
)
def test_what_cannot_keep_its_meaning_stays(project, call, severity):
    result = project.rewrite(f"{HEAD}nnx.{call}\n", "--from-flax=0.10.2")
    assert result.status == 0
    assert result.out.startswith(f"a.py:4: NC301 [{severity}] left as it is")


@pytest.mark.parametrize(
    ("options", "notes"), [([], ["a.py:4: NC301"]), (["--from-flax=0.10.4"], [])]
)
def test_flatten_moves_unless_the_flax_is_known_to_be_old(project, options, notes):
    result = project.rewrite(f"{HEAD}nnx.graph.flatten(model)\n", *options)
    assert (result.text, result.notes) == (f"{HEAD}compat.flatten(model)\n", notes)
