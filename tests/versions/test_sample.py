"""How `COMPAT_TEST_SAMPLE` chooses the cases, in a small project with the same conftest.py."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CASES = "import pytest\n@pytest.mark.parametrize('n', range(80))\ndef test_case(n): pass\n"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "tests").mkdir()
    for name in ("conftest.py", "support.py"):
        shutil.copy(Path(__file__).parents[1] / name, tmp_path / "tests")
    (tmp_path / "tests" / "test_cases.py").write_text(CASES)
    return tmp_path


def run(project, seed, *options):
    """The seed that is printed, and the cases that ran."""
    command = [sys.executable, "-m", "pytest", "-q", "-rp", "tests", *options]
    environment = os.environ | {"COMPAT_TEST_SAMPLE": seed}
    output = subprocess.check_output(command, cwd=project, env=environment, text=True)
    cases = set(re.findall(r"^PASSED (\S+)", output, re.MULTILINE))
    assert len(cases) == 20
    return re.search(r"COMPAT_TEST_SAMPLE=(\S+)", output)[1], cases


def commit(project):
    git = ["git", "-C", project, "-c", "user.name=A", "-c", "user.email=a@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-qm", "Next", "--allow-empty", "--no-gpg-sign"], check=True)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_each_commit_has_its_sample_and_the_printed_seed_repeats_it(project):
    commit(project)
    seed, cases = run(project, "row@commit", "-n", "2")
    commit(project)
    assert run(project, "row@commit")[1] != cases
    assert run(project, seed) == (seed, cases)


def test_without_git_the_tests_choose_the_sample(project):
    _, cases = run(project, "row@commit")
    (project / "tests" / "test_cases.py").write_text(f"{CASES}# changed\n")
    assert run(project, "row@commit")[1] != cases
