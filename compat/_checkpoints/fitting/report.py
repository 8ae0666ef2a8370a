"""What a restore did beyond copying arrays to their own paths."""

import dataclasses

from compat_engine.objects.layout import listing


@dataclasses.dataclass(repr=False)
class Report:
    """Paths are written as in `layers/0/kernel`."""

    restored: int = 0
    """The number of arrays and other values that were written."""
    renamed: dict[str, str] = dataclasses.field(default_factory=dict)
    """From a path in the source to one in the target."""
    derived: dict[str, str] = dataclasses.field(default_factory=dict)
    """For a random stream of the target, the saved one that it comes from."""
    copied: dict[str, str] = dataclasses.field(default_factory=dict)
    """For an array of the target, the saved one that it was tied to."""
    dropped: dict[str, str] = dataclasses.field(default_factory=dict)
    """What today's layout has no place for, or `rename` left out, each with the reason."""
    kept: list[str] = dataclasses.field(default_factory=list)
    """What a source of this kind cannot hold, and so keeps the target's value."""
    missing: list[str] = dataclasses.field(default_factory=list)
    extra: list[str] = dataclasses.field(default_factory=list)
    mismatched: dict[str, str] = dataclasses.field(default_factory=dict)
    hint: str = ""

    def problems(self, limit: int) -> str:
        sections = {
            "Missing from the source": self.missing,
            "Not in the target": self.extra,
            "Mismatched": [f"{path}: {why}" for path, why in self.mismatched.items()],
        }
        return _sections(sections, limit) + self.hint

    def __repr__(self) -> str:
        reasons: dict[str, list[str]] = {}
        for path, why in self.dropped.items():
            reasons.setdefault(why, []).append(path)
        sections = {
            "Renamed": [f"{old} -> {new}" for old, new in self.renamed.items()],
            "Derived": [f"{new} from {old}" for new, old in self.derived.items()],
            "Copied": [f"{new} from {old}" for new, old in self.copied.items()],
            "Kept as in the target": self.kept,
            "Dropped": [  # one reason has many paths, and must not crowd out the others
                f"{paths[0]}{f' and {len(paths) - 1} more' if paths[1:] else ''}: {why}"
                for why, paths in reasons.items()
            ],
        }
        heading = f"Restored {self.restored} array{'' if self.restored == 1 else 's'}.\n"
        return (heading + _sections(sections, 6) + self.problems(6)).rstrip()


def _sections(sections: dict[str, list[str]], limit: int) -> str:
    return "".join(f"{title}:{listing(lines, limit)}" for title, lines in sections.items() if lines)
