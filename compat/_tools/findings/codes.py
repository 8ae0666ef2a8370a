"""The codes of `compat audit` and `compat migrate`. A released code never changes its meaning.

NC1xx differs between the modes, NC2xx changed between Flax 0.10 and 0.12, and NC3xx is about
moving a call to `compat`.
"""

import enum

from compat._tools.errors import ToolError


class Severity(enum.IntEnum):
    """What becomes of a migrated program if a finding is left as it is. The worst is the least."""

    WILL_FAIL = enum.auto()
    CHANGES_NUMBERS = enum.auto()
    ADVICE = enum.auto()

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


class Code(enum.Enum):
    """A kind of finding or rewrite: its id, what it means, and how to fix it by hand."""

    TIED_WEIGHTS = (
        "NC101",
        "a Variable or module is reachable by two paths",
        "keep it in one attribute and pass it to the other user at call time",
    )
    SHARED_RNGS = (
        "NC102",
        "several modules hold the same Rngs or RNG stream",
        "give each module its own Rngs, or pass rngs= at call time",
    )
    REPEATED_ARGUMENT = (
        "NC103",
        "the same object is passed in two arguments",
        "pass it once and reach it through that argument",
    )
    REFERENCE_CYCLE = (
        "NC104",
        "a module refers back to a module that holds it",
        "drop the back reference and pass the parent at call time",
    )
    RETURNED_INPUT = (
        "NC110",
        "the function returns a Variable or module that it was given",
        "do not return it: writes reach the caller's object anyway",
    )
    SOWN_VALUE = (
        "NC120",
        "sow() adds to a module inside the transform",
        "return the value, or nnx.pop it before the function returns",
    )
    STATIC_WRITE = (
        "NC121",
        "a static attribute changes inside the transform, as eval() and train() do",
        "change it before the call",
    )
    ADDED_ATTRIBUTE = (
        "NC122",
        "an attribute is added or deleted inside the transform, as init_cache() does",
        "create or delete it outside the transform",
    )
    REPLACED_ATTRIBUTE = (
        "NC123",
        "a Variable or module is replaced by another inside the transform",
        "write to the value of the existing Variable",
    )
    PREFIX_FILTER = (
        "NC130",
        "StateAxes, StateSharding or another prefix filter works in legacy mode only",
        "build the prefix with compat.prefix(node, {filter: axis})",
    )
    GRAD_WRT = (
        "NC140",
        "outside legacy mode, the gradient of a module has another type and other leaves",
        "pass wrt=nnx.Param, or wrt=FILTER in place of DiffState(argnum, FILTER)",
    )
    LEGACY_CUSTOM_VJP = (
        "NC141",
        "the backward rule has Flax's legacy signature",
        "take (residuals, output_gradient) and return one gradient per argument, as in JAX",
    )
    IN_PLACE_RNG_SPLIT = (
        "NC150",
        "split_rngs or fork_rngs changes its argument in place in legacy mode only",
        "use it as a decorator",
    )
    NOT_A_PYTREE = (
        "NC160",
        "an object is a graph node but not a pytree",
        "derive its class from nnx.Module, without pytree=False",
    )
    DROPPED_WRITE = (
        "NC170",
        "Flax's legacy mode drops this write, and compat keeps it",
        "remove the write if the program relies on losing it",
    )
    OLD_OPTIMIZER = (
        "NC201",
        "from Flax 0.11, an Optimizer does not hold its model",
        "use compat.OldOptimizer, which does; "
        "or compat.Optimizer(model, tx, wrt=nnx.Param) and update(model, grads)",
    )
    PLAIN_CONTAINER = (
        "NC202",
        "from Flax 0.12, a plain list, dict, tuple or None attribute cannot hold modules or arrays",
        "assign compat.List(...), compat.Dict(...) or compat.data(...)",
    )
    STATE_COPY = (
        "NC203",
        "from Flax 0.11, state, split and merge share Variables with their source",
        "pass copy=True to copy as Flax 0.10 did, or copy=False to share",
    )
    VARIABLE_STATE = (
        "NC204",
        "from Flax 0.11, a State holds Variables, and VariableState is a deprecated alias",
        "use nnx.Variable, and type(v) for v.type",
    )
    VARIABLE_ACCESS = (
        "NC205",
        "Flax 0.12 refuses `variable += x` and `variable.name = x`, and deprecates .value",
        "write `variable.value += x` and compat.set_metadata(variable, name=x)",
    )
    EAGER_SHARDING = (
        "NC206",
        "from Flax 0.12, a Variable with a sharding annotation is sharded when it is created",
        "create it under jax.set_mesh(mesh), and read the annotation as .out_sharding",
    )
    LAYER_RNGS = (
        "NC207",
        "from Flax 0.11, Dropout and other layers fork the Rngs that they are given, "
        "which changes the random numbers",
        "make the layer through compat.with_old_rngs, or accept the new numbers",
    )
    CHANGED_API = (
        "NC208",
        "a later Flax has removed or changed this name or option",
        "each finding names its own",
    )
    MODULE_AS_LEAF = (
        "NC209",
        "from Flax 0.11, jax.tree functions look inside a module, which was a leaf",
        "pass is_leaf=lambda x: isinstance(x, nnx.Module)",
    )
    CAPTURED_WRITE = (
        "NC210",
        "this writes to a module or Variable that a JAX transform captured, "
        "which the newest Flax refuses",
        "use compat's transform, such as compat.jit, and pass the object as an argument",
    )
    PICKLED_STATE = (
        "NC211",
        "the newest Flax cannot load an old pickle of a State, Variable, GraphDef or module",
        "load a State with compat.unpickle_state, and put it into a model with compat.restore; "
        "write anything else anew on the old Flax, with compat.save",
    )
    UNBUILT_CLASS = (
        "NC212",
        "the audited run never built this module class, so nothing is known of its containers",
        "audit a run that builds it, or assign compat.data(...) where a plain list, dict, tuple "
        "or None comes to hold modules or arrays",
    )
    SAVED_STATE = (
        "NC213",
        "this saves or loads state whose paths differ in the classes of a later Flax",
        "load old checkpoints with compat.restore(path, target); those of an optimizer need "
        'compat.restore(path, model, at="model") as well',
    )
    USE_COMPAT = (
        "NC301",
        "Flax's own transform or graph function does not follow compat's mode",
        "import compat and call the function of the same name",
    )
    PIN_MODE = (
        "NC302",
        "the call needs graph mode",
        "pass graph=True, and graph_updates= to a transform",
    )
    NOT_EXERCISED = (
        "NC303",
        "the call never ran during the audit",
        "audit a run that reaches it; until then, keep it pinned to graph mode",
    )
    FLAX_MODE_API = (
        "NC304",
        "Flax's mode switches and nnx.prefix are for Flax's own transforms",
        "use compat.set_graph_mode, compat.set_graph_updates or compat.prefix",
    )
    DICT_ORDER = (
        "NC305",
        "Flax sorts the keys of a module's dict when it rebuilds the module, and compat keeps "
        "their order",
        "if the results depend on the order, loop over sorted(...) to keep Flax's",
    )
    FROZEN_MODULE = (
        "NC306",
        "Flax freezes a module that a transform reaches other than as an argument, and compat "
        "does not",
        "if the program relies on the first values, give the function a compat.clone of the module",
    )

    def __init__(self, id: str, meaning: str, fix: str) -> None:
        self.id = id
        self.meaning = meaning
        self.fix = fix

    @property
    def slug(self) -> str:
        """The readable name, such as `tied-weights`."""
        return self.name.lower().replace("_", "-")

    @property
    def severity(self) -> Severity:
        """The class of its findings, unless the rule knows better."""
        if self in _CHANGING_NUMBERS:
            return Severity.CHANGES_NUMBERS
        if self is Code.SAVED_STATE:  # migrate's own rewrites keep the old paths
            return Severity.ADVICE
        if self.id.startswith("NC2") or self in (Code.PIN_MODE, Code.FLAX_MODE_API):
            return Severity.WILL_FAIL
        return Severity.ADVICE


_CHANGING_NUMBERS = frozenset(
    {
        Code.DROPPED_WRITE,
        Code.STATE_COPY,
        Code.LAYER_RNGS,
        Code.MODULE_AS_LEAF,
        Code.DICT_ORDER,
        Code.FROZEN_MODULE,
    }
)


def parse_codes(text: str) -> frozenset[Code]:
    """The codes in a comma-separated list of ids (`NC201`), prefixes (`NC2`) and names."""
    codes: set[Code] = set()
    for word in text.replace(",", " ").split():
        matches = {c for c in Code if c.id.startswith(word.upper()) or c.slug == word.lower()}
        if not matches:
            raise ToolError(f"unknown code {word!r}; `compat migrate --help` lists the codes")
        codes |= matches
    if not codes:
        raise ToolError("the list of codes is empty")
    return frozenset(codes)


STORED_TRANSFORM = (
    "through a stored transform, Flax does not train, save or eval() a layer, and compat does"
)
STORED_TRANSFORM_FIX = (
    "if the program relies on that, transform a function that captures a compat.clone of the layer"
)
"""The form of NC306 that both the audit and the source can show."""

ADVISORY = frozenset({Code.NOT_A_PYTREE, Code.DROPPED_WRITE})
"""The NC1xx codes that keep no call out of tree mode."""
