"""Programs in several styles are upgraded on Flax 0.10, and then print the same numbers here."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

LEFTOVER = re.compile(r"graph(_updates)?=True|OldOptimizer|with_old_rngs\(nnx.Dropout|old_sharding")
PROSE = re.compile(r'#.*|""".*"""')


def prose(texts):
    return sorted(found for text in texts.values() for found in PROSE.findall(text))


@pytest.mark.parametrize("style", ["keywords", "lambdas", "methods", "sharded"])
def test_a_program_reaches_tree_mode_with_its_numbers_and_its_comments(folder, programs, style):
    folder.copy(programs / style)
    numbers, before = folder.numbers("main.py"), folder.texts
    out, _ = folder.upgrade("main.py")
    assert "Not converted" not in out and not LEFTOVER.search(folder.texts["main.py"]), out
    assert folder.numbers_in_tree_mode("main.py") == numbers
    assert set(prose(before)) <= set(prose(folder.texts))


def test_a_script_that_the_run_did_not_load_goes_on_working(folder, programs):
    folder.copy(programs / "package")
    numbers = {script: folder.numbers(script) for script in ("main.py", "report.py")}
    folder.upgrade("-m", "main")
    assert not LEFTOVER.search("".join(folder.texts.values()))
    assert {script: folder.numbers_in_tree_mode(script) for script in numbers} == numbers


def test_a_checkpoint_of_the_old_program_resumes_with_the_same_masks(folder, programs):
    folder.copy(programs / "checkpoints")
    folder.run("main.py", "save")
    numbers = folder.numbers("main.py", "resume")
    folder.upgrade("main.py")
    assert not LEFTOVER.search(folder.texts["main.py"])
    assert folder.numbers_in_tree_mode("main.py", "resume") == numbers


@pytest.mark.parametrize("is_migrated", [False, True])
def test_the_example_keeps_only_the_pins_that_it_needs(folder, is_migrated):
    folder.copy(Path(__file__).parents[2] / "examples/legacy")
    numbers = folder.numbers("train.py")
    if is_migrated:
        folder.run("-m", "compat", "audit", "--output=audit.json", "train.py")
        folder.run("-m", "compat", "migrate", ".", "--audit=audit.json", status=1)
    out, _ = folder.upgrade("train.py")
    pinned = re.findall(r"graph=True.*\s+(?:def|return) (\w+)", folder.texts["train.py"])
    assert pinned == ["tied_loss", "agreement", "adapted_features", "reset_embedding", "shapes"]
    assert re.findall(r": \w+: (NC\d+)", out) == ["NC101", "NC103", "NC104", "NC123", "NC303"]
    assert "Tied weights and cycles are what graph mode is for" in out
    assert folder.numbers_in_tree_mode("train.py") == numbers
