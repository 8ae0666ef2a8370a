"""Programs that take the audit's streams or its process. Each needs a process of its own."""

import pytest

pytestmark = pytest.mark.slow

TIED = "from flax import nnx\nv = nnx.Param(1.0)\nnnx.jit(lambda a, b: 1)(v, v)\n"


def audit(shell, text, *options):
    shell.write(f"import atexit, io, os, sys\n{text}\n", prelude=False)
    return shell.python("-m", "compat", "audit", "--output=audit.json", *options, "main.py")


@pytest.mark.parametrize("raw", ["buffer", "detach()"])
def test_the_program_may_rewrap_its_streams(shell, raw):
    rewrap = "".join(f"sys.{s} = io.TextIOWrapper(sys.{s}.{raw})\n" for s in ("stdout", "stderr"))
    result = audit(shell, f"{rewrap}print('hi')\nsys.exit(3)")
    assert (result.status, result.report["sites"]) == (2, [])
    assert result.out.startswith("hi\n") and "0 of 0 sites" in result.out
    assert result.err.endswith("error: the program exited with status 3\n")


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("os._exit(0)", 1),
        ("atexit.register(os._exit, 0)", 1),
        ("os.execl(sys.executable, 'python', '-c', '')", 2),
    ],
)
def test_require_outlasts_a_sudden_end(shell, ending, status):
    result = audit(shell, TIED + ending, "--require=tree")
    assert (result.status, result.verdicts) == (status, [(4, "jit", "shared", "NC103")])


def test_a_fork_exits_without_a_report(shell):
    result = audit(shell, "os.fork() or os._exit(0)\nos.wait()\nos._exit(0)", "--require=tree")
    assert (result.status, result.out.count("0 of 0 sites")) == (0, 1)
