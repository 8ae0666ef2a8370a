"""The records of a report that are about a later Flax, all in one form."""

from collections.abc import Iterator
from typing import NamedTuple

from compat._tools.findings.codes import Code
from compat._tools.findings.report import Finding, Hazard, Location, Report, SourceChange


class UpgradeItem(NamedTuple):
    location: Location
    title: str
    finding: Finding


def upgrade_items(report: Report) -> Iterator[UpgradeItem]:
    def item(location: Location, title: str, code: Code) -> UpgradeItem:
        finding = Finding(code=code.id, message=code.meaning, fix=code.fix)
        return UpgradeItem(location, title, finding)

    for optimizer in report.optimizers:
        yield item(optimizer, optimizer.subclass or "Optimizer", Code.OLD_OPTIMIZER)
    titles = ((c, f"{c.class_name}.{c.attribute}") for c in report.containers)
    for container, title in {(c.file, c.line, title): (c, title) for c, title in titles}.values():
        yield item(container, title, Code.PLAIN_CONTAINER)
    for call in report.graph_calls:
        if any(finding.code == Code.STATE_COPY.id for finding in call.findings):
            yield item(call, call.name, Code.STATE_COPY)
    for layer in report.rng_layers:
        yield item(layer, layer.class_name, Code.LAYER_RNGS)
    for use in report.variable_uses:
        title = f"metadata {use.metadata}" if use.metadata else "in-place operator"
        yield item(use, title, Code.VARIABLE_ACCESS)
    names = {code.id: code.slug.replace("-", " ") for code in Code}
    worded: list[Hazard | SourceChange] = [*report.hazards, *report.source_changes]
    for record in sorted(worded, key=lambda record: record.code):
        yield UpgradeItem(record, names[record.code], record)
