"""Each public docstring describes every parameter, and has an example that runs."""

import contextvars
import doctest
import inspect
import re

import pytest

import compat


def is_ours_and_no_error(value):
    is_error = isinstance(value, type) and issubclass(value, Exception)
    return not is_error and not value.__module__.startswith("flax.")


def methods(label, owner, *names):
    return {f"{label}.{name}": getattr(owner, name) for name in names}


NAMES = {
    name: value for name in compat.__all__ if is_ours_and_no_error(value := getattr(compat, name))
}
PUBLIC = {
    **NAMES,
    **methods("jit", type(compat.jit(abs)), "trace", "lower", "eval_shape", "clear_cache"),
    **methods("custom_vjp", type(compat.custom_vjp(abs)), "defvjp"),
    **methods("custom_jvp", type(compat.custom_jvp(abs)), "defjvp", "defjvps"),
    **methods("Optimizer", compat.Optimizer, "update"),
    **methods("OldOptimizer", compat.OldOptimizer, "update"),
}


def section(name, title):
    """The indented lines under a title. `inspect.getdoc` would accept an inherited docstring."""
    text = inspect.cleandoc(PUBLIC[name].__doc__ or "")
    found = re.search(rf"^{title}:\n((?:    .*\n|\n)+)", text + "\n", re.MULTILINE)
    return found[1] if found else ""


def signature(name):
    value = PUBLIC[name]
    return inspect.signature(value.__init__ if isinstance(value, type) else value)


def run_examples(name, text, namespace):
    test = doctest.DocTestParser().get_doctest(text, {}, name, None, None)
    test.globs, report = namespace, []
    results = doctest.DocTestRunner(verbose=False).run(test, out=report.append, clear_globs=False)
    if results.failed:
        pytest.fail("".join(report), pytrace=False)


def mode_switches():
    return compat.set_graph_mode.current_value(), compat.set_graph_updates.current_value()


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs_and_leaves_the_mode_alone(name):
    def run():
        namespace, before = {"__name__": "example"}, mode_switches()
        run_examples("compat", compat.__doc__, namespace)  # the imports that examples assume
        run_examples(name, PUBLIC[name].__doc__, namespace)
        assert mode_switches() == before

    example = section(name, "Example")
    assert ">>> " in example
    assert re.search(rf"\.{name.rpartition('.')[2]}\b", example)
    contextvars.copy_context().run(run)  # so that a faulty example cannot affect other tests


@pytest.mark.parametrize("name", PUBLIC)
def test_every_parameter_is_described_in_order(name):
    described = re.findall(r"^    \*{0,2}(\w+): \S", section(name, "Args"), re.MULTILINE)
    assert described == [key for key in signature(name).parameters if key != "self"]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_result_is_described(name):
    has_result = signature(name).return_annotation not in (None, "None")
    assert bool(section(name, "Returns")) == has_result


@pytest.mark.parametrize("name", sorted(NAMES.keys() - {"set_graph_mode", "set_graph_updates"}))
def test_the_modes_are_described(name):
    assert section(name, "Modes")
