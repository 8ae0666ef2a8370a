"""The audit lists what `migrate` would mend or report for a later Flax."""

import pytest

CHANGES = {
    "nnx.with_partitioning(f, ('model',))": "NC206",
    "nnx.with_sharding_constraint(x, None)": "NC208",
    "nnx.field()": "NC208",
    "nnx.VariableState(nnx.Param, x)": "NC204",
    "nnx.Optimizer(x, f)": "NC201",
    "nnx.Dropout(0.1, rngs=x)": "NC207",
}


@pytest.mark.parametrize(("code", "finding"), CHANGES.items())
def test_a_line_that_never_ran_is_listed(shell, old_flax, code, finding):
    result = shell.audit(f"\ndef unused(f, x): return {code}\n")
    assert [(c["line"], c["code"]) for c in result.report["source_changes"]] == [(2, finding)]
    assert f"    {finding} " in result.out.partition("Changes after Flax 0.10")[2]
    assert shell.compat("migrate", ".", "--audit=audit.json", "--check").status != 2


def test_what_the_run_showed_is_listed_once(shell, old_flax):
    out = shell.audit("\nnnx.Dropout(0.1, rngs=nnx.Rngs(0)), nnx.state(Gain())\n").out
    assert (out.count("NC207"), out.count("NC203")) == (1, 1)


def test_code_that_runs_on_any_flax_has_no_changes(shell):
    result = shell.audit("""
        compat.jit(abs)(1)
        def unused(f): return nnx.with_partitioning(f, ('model',), eager_sharding=False)
    """)
    assert result.report["source_changes"] == []


@pytest.mark.parametrize(
    ("code", "is_mended"),
    [
        ("nnx.with_partitioning(print, ('model',))", True),
        ("nnx.Param(X, sharding=('model',))", True),
        ("annotate = nnx.with_partitioning; annotate(print, ('model',))", False),
        ("functools.partial(nnx.Param, sharding=('model',))(X)", False),
        ("nnx.with_metadata(print, **{'sharding': ('model',)})", False),
    ],
)
def test_an_annotation_that_ran_is_listed_once_under_any_name(shell, old_flax, code, is_mended):
    assert shell.audit(f"\n{code}\n").out.count("NC206") == 1
    result = shell.compat("migrate", ".", "--audit=audit.json")
    assert (result.status, "NC206 [will fail]" in result.out) == (is_mended, not is_mended)
