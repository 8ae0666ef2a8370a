import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from compat._tools.migrate import migrator, runner

OLD = "from flax import nnx\nif nnx.Param:\n\tf = 'é', nnx.jit(f)   # é\n"
NEW = "import compat\n" + OLD.replace("nnx.jit", "compat.jit")

SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "mixed": lambda text: text.replace(":\n", ":\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "latin-1": lambda text: f"#!/usr/bin/env python\n# coding: latin-1\n{text}".encode("latin-1"),
    "no final newline": lambda text: text.rstrip().encode(),
    "form feed": lambda text: f"# \u2028\x85\n\f\n{text}\f\n  \n".encode(),
    "odd spacing": lambda text: f"try: 1\nexcept OSError  : 2\n{text}".encode(),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_untouched_bytes_stay(project, save):
    path = project.write(save(OLD))
    assert project.run("a.py").status == 1
    assert path.read_bytes() == save(NEW)
    assert project.run("a.py").status == 0


def test_the_mode_and_a_named_symlink_stay(project):
    path = project.write(OLD)
    path.chmod(0o751)
    Path("link.py").symlink_to(path)
    assert project.run("link.py", "a.py").status == 1
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (NEW.encode(), 0o751)
    assert Path("link.py").is_symlink()


def test_a_failed_write_loses_nothing(project, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = project.write(OLD)
    monkeypatch.setattr(os, "fsync", full_disk)
    result = project.run(".")
    assert (result.status, path.read_bytes(), os.listdir()) == (2, OLD.encode(), ["a.py"])
    assert "a.py: error: No space left on device" in result.err


def test_an_unreadable_file_is_named_and_the_run_goes_on(project, monkeypatch):
    def read_bytes(path, read=Path.read_bytes):
        if path.name == "secret.py":
            raise PermissionError(13, "Permission denied")
        return read(path)

    project.write(OLD, "secret.py")
    good = project.write(OLD, "z.py")
    monkeypatch.setattr(Path, "read_bytes", read_bytes)  # File modes do not stop root.
    result = project.run(".")
    assert (result.status, good.read_bytes()) == (2, NEW.encode())
    assert "secret.py: error: Permission denied" in result.err


def test_check_and_diff_write_nothing(project):
    text = "from flax import nnx\nnnx.Param, nnx.state(m)"
    path = project.write(text)
    check, diff = project.run(".", "--check"), project.run(".", "--diff")
    assert (check.status, diff.status, path.read_text()) == (1, 1, text)
    assert "Would rewrite a.py" in check.out
    no_newline = "\\ No newline at end of file\n"
    assert diff.out == (
        "--- a.py\n+++ a.py\n@@ -1,2 +1,3 @@\n+import compat\n from flax import nnx\n"
        f"-nnx.Param, nnx.state(m)\n{no_newline}+nnx.Param, compat.state(m)\n{no_newline}"
    )
    # A finding gives the line in the file as the command leaves it.
    assert (check.notes, project.run(".").notes) == (["a.py:2: NC203"], ["a.py:3: NC203"])


BAD_FILES = {
    "does not parse: line 2": b"import flax\ndef f(:\n",
    "cannot be decoded": b"import flax\n\n# \xe9\n",
    "cannot be decoded: unknown encoding": b"# coding: nonsense\nimport flax\n",
    # Python 3.14 finds them as it decodes, and earlier ones as they parse.
    "(cannot be decoded|does not parse): .*null bytes": OLD.encode("utf-16-le").replace(
        b"\xe9", b"e"
    ),
    "is nested deeper than the limit of 200": b"import flax.nnx\nx = 1" + b" + 1" * 300,
    "is nested deeper than the limit": b"import flax\nx = " + b"-" * 100_000 + b"1",
    "is nested deeper": b"import flax.nnx\nx = a" + b".b" * 30_000,
    "has more code than the limit": b"import flax\n#" + b"x" * migrator.MAX_CODE_CHARACTERS,
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_and_the_run_goes_on(project, cause):
    bad, good = project.write(BAD_FILES[cause], "bad.py"), project.write(OLD, "good.py")
    result = project.run(".")
    assert (result.status, bad.read_bytes()) == (2, BAD_FILES[cause])
    assert re.search(rf"bad\.py: error: {cause}", result.err)
    assert good.read_bytes() == NEW.encode()


def test_code_near_the_nesting_limit_is_rewritten(project):
    deep = "x = 1" + " + 1" * 190 + "\n"
    assert project.rewrite(OLD + deep).text == NEW + deep


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="this Python knows the syntax")
def test_newer_syntax_is_named_as_a_cause(project):
    project.write(OLD + "type Batch = dict\n")
    assert f"syntax is newer than Python 3.{sys.version_info.minor}" in project.run(".").err


@pytest.mark.parametrize(
    ("name", "first_line"),
    [("app.wsgi", ""), ("a.pyw", ""), ("train.v2", "#!/usr/bin/env python3\n"), ("train", "")],
)
def test_what_the_hook_selects_is_taken(project, name, first_line):
    path = project.write(first_line + OLD, name)
    assert (project.run(name).status, path.read_bytes()) == (1, (first_line + NEW).encode())


def test_without_git_nothing_is_ignored(project, monkeypatch):
    project.write("a.py\n", ".gitignore")
    project.write("", "src/env/pyvenv.cfg")
    for name in ("a.py", "src/deep/b.py", "src/env/c.py"):
        project.write(OLD, name)
    monkeypatch.setenv("PATH", "")
    assert project.run(".").out == f"Rewrote a.py\nRewrote {Path('src/deep/b.py')}\n"


def test_bad_paths_are_named(project):
    project.write(OLD, "notes.txt")
    result = project.run("missing.py", "notes.txt")
    assert result.status == 2
    assert "missing.py: error: cannot be read: No such file" in result.err
    assert "notes.txt: error: is not a Python file" in result.err


def test_files_that_never_mention_flax_are_not_parsed(project):
    for index in range(100):
        project.write("print 'not Python 3'", f"old{index}.py")
    result = project.run(".")
    assert result.status == 0
    assert "40 of 100 files" in result.err


def test_gitignore_is_honoured_unless_a_file_is_named(project):
    project.write("build/\ngen_*.py\n/top.py\n!\n", ".gitignore")
    project.write("!gen_keep.py\n", "src/deep/.gitignore")
    project.write("", "src/env/pyvenv.cfg")
    taken = ["src/deep/gen_keep.py", "src/gen_named.py", "src/top.py", "src/LOUD.PY"]
    skipped = ["src/build/x.py", "src/gen_x.py", "src/env/x.py", "src/.ipynb_checkpoints/x.py"]
    paths = {name: project.write(OLD, name) for name in taken + skipped}
    project.run("src", "src/gen_named.py")
    assert [name for name, path in paths.items() if path.read_bytes() == NEW.encode()] == taken


@pytest.mark.parametrize("module", ["compat.py", "src/compat/__init__.py", "tools/compat.py"])
def test_a_shadowing_module_stops_the_run(project, module):
    project.write("", module)
    path = project.write(OLD, "tools/train.py")
    result = project.run("tools/train.py")
    assert (result.status, path.read_bytes()) == (2, OLD.encode())
    assert f"{Path(module)} would shadow" in result.err


def test_a_compat_module_inside_a_package_does_not_shadow(project):
    for name in ("pkg/__init__.py", "pkg/compat.py"):
        project.write("", name)
    project.write(OLD, "pkg/train.py")
    assert project.run(".").status == 1


def test_a_file_that_changed_since_its_audit_is_refused(project):
    project.write(OLD)
    audit = project.audit()
    path = project.write(OLD + "\n")
    result = project.run(".", audit)
    assert (result.status, path.read_bytes()) == (2, f"{OLD}\n".encode())
    assert "a.py: error: has changed since the audit" in result.err


def test_a_changed_file_that_may_lack_a_pin_is_refused(project):
    project.write(OLD)
    audit = project.audit()
    project.run(".")
    result = project.run(".", audit)
    assert result.status == 2
    assert "a.py: error: has changed since the audit" in result.err


def test_an_audit_is_found_from_another_folder(project, monkeypatch):
    project.write(OLD, "src/a.py")
    project.audit()
    project.write(OLD + "\n", "src/a.py")
    monkeypatch.chdir("src")
    assert "has changed since the audit" in project.run("a.py", "--audit=../audit.json").err


@pytest.mark.parametrize("option", ["--select=NC999", "--ignore=,", "--audit=missing.json"])
def test_a_bad_option_changes_nothing(project, option):
    path = project.write(OLD)
    result = project.run(".", option)
    assert (result.status, path.read_bytes()) == (2, OLD.encode())
    assert result.err.startswith("error: ")


def test_select_limits_the_rules(project):
    assert project.rewrite(OLD, "--select=NC2").text == OLD


@pytest.mark.parametrize(
    ("arguments", "status"), [("--help", 0), ("--version", 0), ("migrate .", 1)]
)
def test_the_command_imports_neither_jax_nor_flax(project, arguments, status):
    project.write(OLD)
    command = [sys.executable, "-X", "importtime", "-m", "compat", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    imported = {line.rpartition("|")[2].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert "compat" in imported
    assert not imported & {"jax", "jaxlib", "flax"}


def git(*arguments):
    if shutil.which("git") is None:
        pytest.skip("needs git")
    subprocess.run(["git", *arguments], check=True, capture_output=True)


@pytest.mark.parametrize("ignore", ["*\n!*/\n!a.py\n", "src/**\n!src/a.py\n", "src/**/\nb.py\n"])
def test_git_says_what_is_ignored(project, ignore):
    git("init")
    project.write(ignore, ".gitignore")
    project.write(OLD, "src/a.py")
    project.write(OLD, "src/b.py")
    assert project.run(".").out == f"Rewrote {Path('src/a.py')}\n"


def test_what_is_taken_in_a_repository(project):
    git("init")
    git("init", "inner")
    project.write("gen_*.py\nbuild/\n", ".gitignore")
    project.write("", "env/pyvenv.cfg")
    taken = ["gen_tracked.py", "inner/x.py", "new \xe9.py"]
    for name in [*taken, "deleted.py", "gen_x.py", "env/lib/x.py", "build/x.py"]:
        project.write(OLD, name)
    git("add", "--force", "gen_tracked.py", "deleted.py")
    Path("deleted.py").unlink()
    Path("link.py").symlink_to("gen_x.py")
    result = project.run(".")
    assert (result.status, result.out) == (1, "".join(f"Rewrote {Path(n)}\n" for n in taken))
    assert project.run("build").status == 1


@pytest.mark.parametrize(
    "names",
    [
        ["lib/__init__.py", "lib/tools/compat.py", "lib/tools/train.py"],
        ["lib/tools/compat.py", "main.py"],
        ["lib/compat.py", "lib/models/net.py"],
    ],
)
def test_a_nested_compat_module_does_not_shadow(project, names):
    for name in names:
        project.write(OLD, name)
    assert project.run(".").status == 1


@pytest.fixture
def ctrl_c():
    """A shell starts its background jobs with that signal ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def test_an_interrupted_run_has_named_and_reported_what_it_rewrote(project, monkeypatch, ctrl_c):
    def write_and_interrupt(path, content):
        path.write_bytes(content)
        signal.raise_signal(signal.SIGINT)

    project.write(OLD + "nnx.state(m)\n")
    later = project.write(OLD, "b.py")
    monkeypatch.setattr(runner, "write_atomically", write_and_interrupt)
    result = project.run(".")
    assert (result.status, later.read_bytes()) == (130, OLD.encode())
    assert result.out.startswith("Rewrote a.py\na.py:5: NC203")
    assert result.err.startswith("Interrupted: 1 of 2 files rewritten")
