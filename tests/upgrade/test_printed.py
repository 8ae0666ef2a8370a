import pytest

from compat._tools.upgrade.runs.printed import first_difference

ORIGINAL = "step 1 loss 0.5124 in 1.3s\n[ 1.5 -2. ]\nmain.py:7] done\n"
OTHER = ORIGINAL.replace("1.3s", "2.9s")


@pytest.mark.parametrize(
    ("old", "new", "differs"),
    [
        ("1.3s", "7.0s", False),
        ("0.5124", "0.5125", False),
        ("[ 1.5", "[1.5", False),
        ("0.5124", "0.5224", True),
        ("0.5124", "nan", True),
        ("step 1", "step 2", True),
        ("-2.", "2.", True),
        ("loss", "gain", True),
        ("py:7", "py:8", False),
    ],
)
def test_only_a_number_that_is_steady_counts_and_only_beyond_its_last_digit(old, new, differs):
    assert bool(first_difference(ORIGINAL, [OTHER], ORIGINAL.replace(old, new))) == differs
