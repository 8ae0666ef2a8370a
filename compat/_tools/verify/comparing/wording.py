"""Say how a leaf differs."""

from compat._tools.verify.comparing.pairs import Pair
from compat._tools.verify.comparing.series import Step
from compat._tools.verify.recording.events import Role
from compat._tools.verify.recording.fingerprint import cosine


def percent(share: float) -> str:
    return f"{share:.1e}" if share < 1e-3 else f"{100 * share:,.{0 if share >= 0.1 else 2}f}%"


def of_mismatch(pair: Pair) -> str:
    """A difference that no tolerance allows, if there is one."""
    if not pair.is_alike:
        old, new = (f"{leaf.dtype}{list(leaf.shape)}" for leaf in (pair.old_leaf, pair.new_leaf))
        return f"was {old}, is {new}"
    had, has = pair.old.not_finite, pair.new.not_finite
    if had != has:
        which = "other" if had and has else "new" if has else "lost its"
        return f"has {which} NaNs, infinities or masks"
    if pair.role is Role.RANDOM:
        return "is another key" if pair.old_leaf.dtype.startswith("key") else of_value(pair)
    return ""


def of_value(pair: Pair) -> str:
    if pair.elements == 1 and "complex" not in pair.old_leaf.dtype:
        return f"was {pair.old.sketch[0] + 0.0:.6g}, is {pair.new.sketch[0] + 0.0:.6g}"
    if pair.relative_error < 1e-7:
        return "differs in its last bits"
    text = f"differs by {percent(pair.relative_error)}"
    if not pair.old.size:
        return "was zero, and is not"
    ratio = pair.new.size / pair.old.size
    if abs(ratio - 1) < 1e-6 and pair.relative_error > 0.01:
        return f"{text}, with the same norm, as after a permutation"
    if abs(ratio - 1) > 1e-3 and cosine(pair.old.sketch, pair.new.sketch) > 1 - 1e-9:
        sign = "-" * bool(pair.old.sketch @ pair.new.sketch < 0)
        return f"is {sign}{ratio:.4g} times what it was"
    return text


def of_step(pair: Pair, step: Step) -> str:
    if not step.size:
        return f"{of_value(pair)}; in the recording it stayed as it was"
    if cosine(step.gap, step.recorded) > 0.999:
        scale = float(step.gap @ step.recorded / (step.recorded @ step.recorded))
        if scale > -0.99:
            return f"its step is {percent(abs(scale))} {'larger' if scale > 0 else 'smaller'}"
    return f"{of_value(pair)}, which is {percent(step.error / step.size)} of its step"
