def test_in_place_operators_and_assigned_metadata_are_recorded(shell, old_flax):
    result = shell.audit("""
        v = nnx.Param(jnp.ones(()))
        v += 1
        v.value *= 3
        v.tag = "a"
        print(v.value, v.tag)
    """)
    uses = [(use["line"], use["metadata"]) for use in result.report["variable_uses"]]
    assert uses == [(3, ""), (5, "tag")]
    assert result.out.startswith("6.0 a\n")
    assert "main.py:5  metadata tag\n    NC205" in result.out
