import pytest

from compat._tools.findings.report import ContainerRecord

HEAD = """\
from flax import nnx
class Block(nnx.Module): ...
class Net(Block):
  def __init__(self, given, rngs):
"""


def program(body):
    return HEAD + "".join(f"    {line}\n" for line in body.split("\n"))


@pytest.mark.parametrize(
    ("wrapper", "body"),
    [
        ("List", "self.xs = <[nnx.Linear(1, 1, rngs=rngs), nnx.relu]>"),
        ("List", "self.xs: list = <[\n  Block()  # why\n  for _ in given\n]>"),
        ("List", "self.xs = <[]>\nfor _ in given: self.xs.append(nnx.Param(0))"),
        ("List", "xs = []\nfor _ in given: xs.append(Block())\nself.xs = <xs>"),
        ("Dict", "self.xs = <{'a': Block()}>"),
        ("Dict", "self.xs = <{}>\nfor i in given: self.xs[f'x{i}'] = Block()"),
        ("data", "self.xs = <{i: Block() for i in given}>"),
        ("List", "self.xs = <[nnx.relu]>\nself.xs.insert(0, Block())"),
        ("Dict", "self.xs = <{'values': Block()}>"),
        ("data", "self.xs = <(Block(), Block())>"),
        ("data", "self.xs = <[[Block()], [Block()]]>"),
        ("data", "xs = []\nself.xs = <xs>\nxs.append(Block())"),
        ("data", "self.xs = <[Block()]>\nprint(self.xs + given)"),
        ("Dict", "self.xs = <{}>\ndef adapt(net): net.xs['a'] = Block()"),
        ("data", "self.xs = <None>\nif given: self.xs = Block()"),
    ],
)
def test_a_proved_container_is_wrapped(project, wrapper, body):
    result = project.rewrite(program(body.replace("<", "").replace(">", "")))
    wrapped = body.replace("<", f"compat.{wrapper}(").replace(">", ")")
    assert result.text == "import compat\n" + program(wrapped)


def test_a_bare_tuple_gets_parentheses(project):
    assert "= compat.data((Block(), 1))\n" in project.rewrite(program("self.xs = Block(), 1")).text


@pytest.mark.parametrize(
    ("text", "notes"),
    [
        (program("self.sizes = [1, 2]\nself.log = []\nself.log.append(given)"), []),
        (program("xs = [Block()]\nself.net = nnx.Sequential(*xs)"), []),
        (program("self.xs = nnx.List([Block()])"), []),
        (program("self.xs = [Block()]  # compat: ignore"), []),
        (program("self.xs = [Block()]").replace("Net(Block)", "Net"), []),
        (program("self.xs = [Imported(rngs=rngs)]"), ["a.py:5: NC202"]),
        (program("self.xs = given\nfor layer in self.xs: layer(1)"), ["a.py:5: NC202"]),
        (program("self.xs = [make(given)]\nself.xs[0](1)"), ["a.py:5: NC202"]),
        (program("self.xs, self.ys = [], []\nself.ys[0](1)"), ["a.py:5: NC202"]),
        (program("self.xs = {}\ndef adapt(net): net.xs['a'] = make()"), ["a.py:5: NC202"]),
        (program("self.xs = [nnx.relu, lambda x: x]\nself.xs[0](1)"), []),
        (program("if given: self.x = Block()\nelse: self.x = None"), []),
    ],
)
def test_left_alone(project, text, notes):
    result = project.rewrite(text)
    assert (result.text, result.notes) == (text, notes)


def migrate_audited(project, text, line, kind):
    project.write(text)
    record = ContainerRecord(file="a.py", line=line, class_name="Net", attribute="xs", kind=kind)
    return project.migrate(project.audit(containers=[record]))


@pytest.mark.parametrize(
    ("value", "kind", "wrapper"),
    [
        ("[make(i) for i in given]", "list", "List"),
        ("dict(a=make())", "dict", "Dict"),
        ("given", "list", "data"),
        ("None", "other", "data"),
    ],
)
def test_an_audited_container_is_wrapped(project, value, kind, wrapper):
    result = migrate_audited(project, program(f"self.xs = {value}"), 5, kind)
    assert result.text == "import compat\n" + program(f"self.xs = compat.{wrapper}({value})")


def test_the_audit_leads_to_a_file_that_never_mentions_flax(project):
    text = '"""Doc."""\n@final\nclass Net(Base):\n  def __init__(self): self.xs = [make()]\n'
    assert migrate_audited(project, text, 4, "list").text == (
        text.replace("@final", "import compat\n@final").replace("[make()]", "compat.List([make()])")
    )


@pytest.mark.parametrize("body", ["setattr(self, 'xs', given)", "self.xs = xs = []"])
def test_an_indirect_assignment_is_reported(project, body):
    result = migrate_audited(project, program(body), 5, "list")
    assert (result.text, result.notes) == (program(body), ["a.py:5: NC202"])


def test_extending_a_wrapped_container_is_no_finding(project):
    project.write(program("self.xs = []\nself.xs += given"))
    fields = {"file": "a.py", "class_name": "Net", "attribute": "xs", "kind": "list"}
    records = [ContainerRecord(line=line, **fields) for line in (5, 6)]
    result = project.migrate(project.audit(containers=records))
    assert (result.notes, "self.xs = compat.data([])" in result.text) == ([], True)


def test_a_walk_in_another_file_meets_no_new_module(project):
    project.write("print(list(net.iter_modules()))", "b.py")
    text = "from flax import nnx\nclass N(nnx.Module):\n  def f(self): self.a = [nnx.Linear()]\n"
    assert "compat.data([nnx.Linear()])" in project.rewrite(text).text


DATACLASS = """\
import compat, dataclasses, jax, typing as tp
from flax import nnx
@dataclasses.dataclass
class Net(nnx.Module):
  {}
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("parts: list[nnx.Linear]", "parts: list[nnx.Linear] = compat.data()"),
        (
            "a: dict[str, jax.Array] | None = None",
            "a: dict[str, jax.Array] | None = compat.data(default=None)",
        ),
        (
            "a: tp.Sequence[nnx.Module] = dataclasses.field(default_factory=list)",
            "a: tp.Sequence[nnx.Module] = compat.data(default_factory=list)",
        ),
        ("widths: tp.Sequence[int]", None),
        ("first: nnx.Linear", None),
        ("head: nnx.Linear | None = None", None),
        (
            "head: nnx.Linear | None = None\nnet.head = make()",
            "head: nnx.Linear | None = compat.data(default=None)\nnet.head = make()",
        ),
    ],
)
def test_a_dataclass_field_is_declared_as_data(project, old, new):
    result = project.rewrite(DATACLASS.format(old))
    expected = DATACLASS.format(new or old)
    assert (result.text, result.notes) == (expected, [])


def test_a_field_of_unknown_items_needs_an_audit(project):
    assert project.rewrite(DATACLASS.format("parts: list")).notes == ["a.py:5: NC202"]
    record = ContainerRecord(file="a.py", line=5, class_name="Net", attribute="parts", kind="list")
    result = project.migrate(project.audit(containers=[record]))
    assert (result.text, result.notes) == (DATACLASS.format("parts: list = compat.data()"), [])
