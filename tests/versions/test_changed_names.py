"""Each public name of this Flax is in the newest one, or `compat migrate` knows that it is gone."""

import inspect
from pathlib import Path

import flax
import pytest
from flax import nnx

from compat._tools.migrate.rules.changed_api.flax_changes import CHANGES

NEWEST, *NEWEST_NAMES = Path(__file__).with_name("newest_names.txt").read_text().split()
GONE = {name for change in CHANGES if change.is_gone for name in change.names.split()}


def public_names():
    members = (*vars(nnx).items(), *vars(nnx.bridge).items())
    return {name for name, value in members if name[0] != "_" and not inspect.ismodule(value)}


def test_no_name_goes_unreported():
    assert public_names() - set(NEWEST_NAMES) - GONE <= {"VariableState"}  # that one is NC204


def test_the_stored_names_are_those_of_their_release():
    if flax.__version__ != NEWEST:
        pytest.skip(f"needs Flax {NEWEST}")
    assert sorted(public_names()) == NEWEST_NAMES
    assert GONE.isdisjoint(NEWEST_NAMES)
