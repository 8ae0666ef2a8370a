"""`Source` gives the answers of LibCST's metadata providers, which it replaces for speed."""

import sys
from pathlib import Path

import libcst as cst
import pytest
from libcst import metadata

from compat._tools.syntax.sites import imported_references, is_target, references
from compat._tools.syntax.source import MAX_DEPTH, Source, SourceError, check_syntax, imported_path

ROOT = Path(__file__).parents[2]

SCOPES = """
import flax.nnx, os.path as osp, typing, typing_extensions as te
import flax.nnx.graph
from typing import Literal, NewType, Optional, TypeVar, cast
from flax import nnx, nnx as again
from . import sibling
from star import *
flax.nnx.graph.split(x).a[flax.nnx.jit].b, flax.nnx.X[0].y, (flax.nnx).jit, flax.other
flax.nnx.jit = len = len(later)
T = TypeVar(name, bound="nnx.Module")
N = NewType("N", "nnx.Param")
cast("nnx.State", "nnx"), typing.cast(Optional["flax.nnx.Rngs"], 1), te.Optional["nnx"]
a: Literal["nnx"] = ["nnx"]
b: "nnx" ".Linear" = f("nnx")
c: "not python!"
d: "[y for y in nnx]"
later = (n := n) + n
[p, *q], r.s, t[u] = v = w = p
p += p
del p, r.s
@nnx.jit(f)
async def f(a, /, b=a, *c: nnx.X, d: "T" = lambda d=d: d, **e) -> a:
    global later, made
    made = later = nnx
    for i, j in i:
        async with j as (k, l), k as m.n:
            nnx = await k
    else:
        import flax.linen
    def inner():
        nonlocal nnx
        nnx = flax.nnx, flax.linen
    try:
        yield {k: v for k in k if (z := k) for v in v if v}, {s for s in z}, (g for g in g)
    except (A, e) as e:
        raise e from a
class C(nnx.Module, metaclass=C):
    nnx = nnx
    xs = [nnx for _ in nnx]
    def method(self, cast=nnx):
        return nnx, cast("nnx", self), f"{nnx}" "x"
class D: D = D
match a:
    case nnx.Param(value=v) | [v, *rest] | {"k": v, **rest} as whole if v:
        v
"""
LAYOUT = '''# header

x = f"{a}" + f"{a!r:>{w}} {b=}" + f"""
{c}
""" + \\
    ((a.b).c(d.e).f, (g)) if not not h else -i[j:k, ...][l]
if x: y; z;  # trailing
elif (
    # inside
    y
):
\tdef f(é="""
""", *, b):

\t    # above
\t    return (a and b
\t            and c or d)
\t    # below
else:
  match x:
     # before a case
     case 1:
        with (a as b,
  c): g(*a, k=(yield), **b)
     # after a case
from a import (b,  # why
    c)
# no line break after this'''
TYPE_PARAMETERS = """
type A[T: B, *Ts, **P] = list[T, A]
@T
def f[T](a: T = T) -> T: return T
class C[T](B[T]):
    x = 1
    def m[U: x](self, a: x) -> U: return x, T
try: pass
except* E as e: e
"""


def scope_key(scope):
    return type(scope), getattr(scope, "node", None)


def binding_key(binding):
    readers = frozenset((access.node, scope_key(access.scope)) for access in binding.references)
    node = getattr(binding, "node", None)
    return type(binding), binding.name, node, scope_key(binding.scope), readers


def assert_agrees(text):
    source = Source(text)
    wrapper = metadata.MetadataWrapper(source.module, unsafe_skip_copy=True)
    parents = wrapper.resolve(metadata.ParentNodeProvider)
    ranges = wrapper.resolve(metadata.PositionProvider)
    scopes = wrapper.resolve(metadata.ScopeProvider)
    spans = {
        node: ((r.start.line, r.start.column), (r.end.line, r.end.column))
        for node, r in ranges.items()
        if node in parents and not isinstance(node, cst.SimpleWhitespace | cst.Newline)
    }
    by_type = {}
    for node in sorted(spans, key=spans.get):
        by_type.setdefault(type(node), []).append(node)
    # The innermost first, or one printing of the whole module would answer for all.
    for node in sorted(spans, key=lambda node: -len(list(source.ancestors(node)))):
        assert source.parent(node) is parents[node]
        assert source.span(node) == spans[node]
        holder = next(n for n in (node, *source.ancestors(node)) if n in scopes)
        assert scope_key(source.scope(node)) == scope_key(scopes[holder])
    for cls, nodes in by_type.items():
        assert list(map(spans.get, source.nodes(cls))) == list(map(spans.get, nodes))
    printed = source.module.code.split("\n")
    for line in range(len(source.lines), 0, -1):
        assert source.is_exact(line) == (printed[line - 1 : line] == source.lines[line - 1 : line])
    _assert_names_agree(source, set(scopes.values()), spans)


def _assert_names_agree(source, scopes, spans):
    def summary(scopes):
        # A quoted type is parsed anew by each side, so its own scopes cannot be matched.
        real = (s for s in scopes if getattr(s, "node", None) in spans or s is s.globals)
        return {
            (scope_key(scope), binding.name, getattr(binding, "node", None)): binding_key(binding)
            for scope in real
            for binding in scope.assignments
        }

    assert summary(source.scopes) == summary(scopes)
    accesses = {access.node: access for scope in scopes for access in scope.accesses}
    read = []
    for node in sorted((n for n in spans if type(n) in (cst.Name, cst.Attribute)), key=spans.get):
        bindings, parts, root = None, [], node
        while True:
            if bindings is None and root in accesses:
                bindings = accesses[root].referents
            if not isinstance(root, cst.Attribute):
                break
            parts.insert(0, root.attr.value)
            root = root.value
        bindings = (bindings or ()) if isinstance(root, cst.Name) else ()
        assert {binding_key(b)[:4] for b in source.bindings(node)} == {
            binding_key(b)[:4] for b in bindings
        }
        paths = {path and ".".join([path, *parts]) for path in map(imported_path, bindings)}
        assert source.paths(node) == paths
        if bindings and not is_target(source, node):
            read.append(node)
    assert references(source) == read
    assert imported_references(source) == [node for node in read if any(source.paths(node))]


@pytest.mark.parametrize(
    "text",
    [SCOPES, LAYOUT, "", "x", "try: a\nexcept E : b\nc\n", "\fif a:\n\f  b\n\f\n  c \\\n\n\fd\n"],
    ids=["scopes", "layout", "empty", "no-line-break", "dropped-space", "odd-indent"],
)
def test_agrees_with_libcst(text):
    assert_agrees(text)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is newer")
def test_agrees_with_libcst_on_type_parameters():
    assert_agrees(TYPE_PARAMETERS)


@pytest.mark.parametrize(
    "name", ["examples/legacy/train.py", "compat/_tools/migrate/editing/imports.py"]
)
def test_agrees_with_libcst_on_real_code(name):
    assert_agrees((ROOT / name).read_text("utf-8"))


def test_the_densest_nesting_counts_towards_the_limit():
    check_syntax("-" * (MAX_DEPTH - 4) + "x")
    with pytest.raises(SourceError, match="nested deeper"):
        check_syntax("-" * (MAX_DEPTH - 3) + "x")
