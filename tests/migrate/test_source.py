"""`Source` agrees with Python's own compiler on scopes, and with its tokenizer on places."""

import ast
import symtable
from collections import Counter
from pathlib import Path

import pytest

from compat._tools.syntax.source import Source
from compat._tools.syntax.tree import MAX_DEPTH, SourceError

ROOT = Path(__file__).parents[2]
SCOPES = """
import flax.nnx, os.path as osp
from flax import nnx, nnx as again
later = (n := n) + n
[p, *q], r.s, t[u] = v = w = p
@nnx.jit(f)
async def f(a, /, b=a, *c: nnx.X, d=lambda d=d: d, **e) -> a:
    global later, made
    made = later = nnx
    async for i, j in i:
        async with j as (k, l), k as m.n:
            nnx = await k
    else:
        import flax.linen
    def inner():
        nonlocal nnx
        nnx = flax.nnx, flax.linen, later
        def innermost(): return nnx, osp
    try:
        del b
    except (A, e) as error:
        raise error from a
    class Local:
        a = 1
        def method(self): return a, Local
    match a:
        case nnx.Param(value=v) | [v] if v: return v
        case [*rest] | {**rest} as whole: return rest, whole
class C(nnx.Module, metaclass=C):
    again = 1
    def method(self, x=again):
        return again, f"{nnx}", self
"""


def bound_by_the_compiler(table):
    """For each function and class, its line and each name that it binds itself."""
    for child in table.get_children():
        is_comprehension = child.get_name().endswith(("comp", "genexpr", "__annotate__"))
        if not is_comprehension:
            for symbol in child.get_symbols():
                if symbol.is_local() and not symbol.get_name().startswith(("__", ".")):
                    yield child.get_lineno(), symbol.get_name(), "own"
                elif symbol.is_referenced() and not symbol.get_name().startswith(("__", ".")):
                    yield child.get_lineno(), symbol.get_name(), symbol.is_free() and "outer"
        yield from bound_by_the_compiler(child)


def test_names_resolve_as_the_compiler_resolves_them():
    source = Source(SCOPES)
    scopes = [*source.nodes(ast.FunctionDef), *source.nodes(ast.ClassDef)]
    scopes = {scope.lineno: scope for scope in scopes}
    expected = Counter(bound_by_the_compiler(symtable.symtable(SCOPES, "a.py", "exec")))
    expected.pop((7, "d", "own"))  # The lambda shares its line with `f`.
    assert len(expected) > 30
    for line, name, where in expected:
        symbol = source.scopes.look_up(name, scopes[line])
        home = symbol.scope if symbol else source.module
        found = "own" if home is scopes[line] else home is not source.module and "outer"
        assert (line, name, found) == (line, name, where)


@pytest.mark.parametrize(
    "code",
    [
        "probe(m)",
        "probe(m); m = 1",
        "class C:\n    m = probe(m)",
        "class C:\n    m = 1\n    [probe(m) for _ in 'a']",
        "class C:\n    m = 1\n    def f(): probe(m)\n    f()",
        "[probe(m) for m in [1]]",
        "[m for m in [probe(m)]]",
        "def f():\n    [m := 1 for _ in 'a']\n    probe(m)\nf()",
        "def f(m=probe(m)): ...",
        "(lambda m: probe(m))(1)",
        "def f():\n    m = 1\n    def g():\n        global m\n        probe(m)\n    g()\nf()",
    ],
)
def test_a_name_is_the_import_where_python_finds_it_so(code):
    text, seen = f"import math as m\n{code}", []
    exec(text, {"probe": seen.append})
    source = Source(text)
    (argument,) = source.parent(source.names("probe")[0]).args
    assert source.is_surely(argument, "math") == (seen != [1])


@pytest.mark.parametrize(
    "layout",
    [
        "x = <é.b>",
        "'é', <(é.b)>",
        "f(<é.b>)",
        "f(<(é.b)>)",
        "f(<((é.b))>,)",
        "(<(é.b)>, 1)",
        "(<é.b> + 1)",
        "class C(<é.b>): ...",
        "class C(<(é.b)>,): ...",
        "x = <(  # (\n\t é.b  # )\n)>",
        "f(  # (\n <é.b>\n)",
        "f('#', <(\n é.b)>)",
        "x = <( \\\n é \\\n .b)>",
        "x = f'''é\n{<(é.b)>}'''",
    ],
)
def test_an_expression_has_its_own_parentheses_and_no_others(layout):
    source = Source(layout.replace("<", "").replace(">", ""))
    assert source.text(source.attributes("b")[0]) == layout.split("<")[1].split(">")[0]


@pytest.mark.parametrize("name", ["examples/legacy/train.py", "compat/_tools/syntax/scopes.py"])
def test_the_text_of_each_call_parses_to_that_call(name):
    source = Source((ROOT / name).read_text("utf-8"))
    for call in source.nodes(ast.Call):
        assert ast.dump(ast.parse(f"({source.text(call)})", mode="eval").body) == ast.dump(call)


def test_the_densest_nesting_counts_towards_the_limit():
    Source("-" * (MAX_DEPTH - 3) + "x")
    with pytest.raises(SourceError, match="nested deeper"):
        Source("-" * (MAX_DEPTH - 2) + "x")
