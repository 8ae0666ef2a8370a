"""The extension's own functions: against their twins, and on tables and objects that are wrong."""

import collections
import contextlib
import gc
import random
import weakref

import pytest
from plans.structures import Config, Meddler, model

from compat_engine.changes import write_back
from compat_engine.objects.walk import walk
from compat_engine.plan import contents, native, native_plan, shape

pytestmark = pytest.mark.skipif(not native.IS_IN_USE, reason="the C extension is not in use")
ERRORS = KeyboardInterrupt, MemoryError, KeyError


class Slotted:
    __slots__ = ("value",)


class Roomy:
    pass


class Frozen(Slotted):
    __slots__ = ()
    value = property(lambda self: 0)


class Borrower:
    """It has a slot's descriptor, and no room for the slot."""

    value = Slotted.value


def failing(error):
    def fail(self):
        raise error

    return type("Failing", (), {"value": property(fail)})()


def reader_of_value(obj, how=native_plan._Read.FIELDS, argument=("value",)):
    """A plan that gives `obj.value` as its static value."""
    form = native_plan._Form(how, type(obj), argument, 1)
    gatherer = native.extension.Gatherer((0,), (form,), (0, 0, -1), (), (), 1, 1, 1)
    gatherer.last = (None,)
    return gatherer


def follow_value(obj):
    return native.extension.follow([obj], False, None, (0,), ("value",), (int,), False, None)


@pytest.mark.parametrize("error", ERRORS)
def test_no_error_of_a_property_is_cleared(error):
    obj = failing(error)
    with pytest.raises(error):
        reader_of_value(obj).gather([obj])
    with pytest.raises(error):
        reader_of_value(obj, native_plan._Read.CALL, lambda obj: [obj.value]).gather([obj])
    with pytest.raises(error):
        follow_value(obj)


@pytest.mark.parametrize("make", [Slotted, Roomy, lambda: failing(AttributeError)])
def test_a_missing_field_is_a_miss(make):
    obj = make()
    assert reader_of_value(obj).gather([obj]) is None
    assert follow_value(obj) is None


@pytest.mark.parametrize("error", [*ERRORS, AttributeError])
def test_no_error_of_a_key_is_cleared(error):
    def fail():
        raise error

    table = {Meddler(): 1}
    with pytest.raises(error), Meddler.armed(fail):
        native.extension.follow([table], True, None, (0,), (Meddler(),), (int,), False, None)


def test_a_borrowed_slot_is_not_read():
    with pytest.raises(TypeError, match="doesn't apply"):
        reader_of_value(Borrower()).gather([Borrower()])


@pytest.mark.parametrize("last", [Slotted, Roomy, Frozen, Borrower, int])
def test_set_fields_is_like_its_twin(last):
    def outcome(set_fields):
        objects, error = [Slotted(), Slotted(), Roomy(), last(), Slotted()], None
        try:
            set_fields(objects, "value", [1, 2, 3, 4, 5])
        except (AttributeError, TypeError) as caught:
            error = type(caught)
        return error, [getattr(obj, "value", None) for obj in objects if type(obj) is not Borrower]

    assert outcome(native.extension.set_fields) == outcome(write_back._set_fields)


def test_set_fields_outlives_an_old_value_that_empties_its_lists():
    class Spiteful:
        def __del__(self):
            objects.clear()
            values.clear()

    objects, values = [first := Slotted(), Slotted()], [[1], [2]]
    first.value = Spiteful()
    native.extension.set_fields(objects, "value", values)
    assert first.value == [1]


@pytest.mark.parametrize("size", [0, 1, 2, 7, 1000])
def test_distinct_is_like_its_twin(size):
    objects = [object() for _ in range(size)]
    for given in (objects, objects + objects[:1], tuple(objects[-1:] + objects)):
        assert native.extension.distinct(given) == shape._distinct(given)


@pytest.mark.parametrize(
    "make, change",
    [
        (lambda: [1, "a"], list.reverse),
        (lambda: [1, "a"], list.pop),
        (lambda: {"a": 1, "b": 2}, lambda items: items.update(a=items.pop("a"))),
        (lambda: collections.OrderedDict(a=1, b=2), lambda items: items.move_to_end("a")),
        (lambda: {1, 2}, lambda items: items.add(3)),
        (lambda: vars(Config([1])), lambda items: items.update(sizes=[1])),
    ],
)
def test_has_parts_is_like_its_twin(make, change):
    held = contents._parts(obj := make())
    addresses = contents._addresses(held)
    assert native.extension.has_parts(obj, addresses) and contents._has_parts(obj, addresses)
    change(obj)
    assert not (native.extension.has_parts(obj, addresses) or contents._has_parts(obj, addresses))


def spoilt(value, generator):
    """The table, with one part of it wrong."""
    if isinstance(value, tuple) and value and generator.random() < 0.9:
        at = generator.randrange(len(value))
        return *value[:at], spoilt(value[at], generator), *value[at + 1 :]
    if isinstance(value, tuple):
        return value[:-1]
    near = [value + 1, value - 1, -value] if isinstance(value, int) else []
    return generator.choice([*near, *near, -1, 0, 3, 2**40, None, (), "name", dict])


def test_a_wrong_table_is_refused_or_does_no_harm():
    generator, roots, outcomes = random.Random(0), [model()], collections.Counter()
    flat = walk(roots, ["m"])
    table, layout = native_plan._Table(flat), flat.layout
    parts = layout.roots, table.forms, table.steps, layout.leaves, layout.identities
    arguments = *map(tuple, parts), len(layout.entries), table.registers, table.values
    for _ in range(5000):
        outcome = "refused"
        with contextlib.suppress(TypeError, ValueError, IndexError, AttributeError, SystemError):
            gatherer = native.extension.Gatherer(*spoilt(arguments, generator))
            gatherer.last = (None,) * table.values
            outcome = "hit" if gatherer.gather(roots) else "miss"
        outcomes[outcome] += 1
    assert min(outcomes[each] for each in ("refused", "hit", "miss")) > 100


def test_a_cycle_through_a_plan_is_collected():
    gatherer, obj = reader_of_value(Roomy()), Roomy()
    gatherer.last, reference = ((gatherer, obj),), weakref.ref(obj)
    del gatherer, obj
    gc.collect()
    assert reference() is None
