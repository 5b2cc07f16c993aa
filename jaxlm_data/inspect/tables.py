"""The report of `plan`, as text. A column that is zero for every source is left out."""

from collections.abc import Sequence
from typing import Any

from jaxlm_data.terminal import escape_controls

_HOLDS = ("kind", "rows", "tokens", "padding")
_GIVES = ("share", "drawn", "epochs", "token_share", "real_tokens", "scored_tokens")
_LEFT_OUT = ("dropped_tokens", "truncated_tokens", "unscored_documents")


class Report(dict[str, Any]):
    """What `plan` returns: a dict that prints as the command's tables."""

    hosts: int | None = None  # among which the batches were checked to divide

    def __repr__(self) -> str:
        try:
            return _report_text(self, self.hosts)
        except (KeyError, TypeError):  # a program has taken it apart
            return super().__repr__()


def cell(value: Any, column: str = "") -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.2%}" if column in ("share", "token_share", "padding") else f"{value:,.2f}"
    return f"{value:,}" if isinstance(value, int) else escape_controls(str(value))


def _table(title: str, rows: dict[str, dict[str, Any]], columns: Sequence[str]) -> str:
    cells = [[title, *(column.replace("_", " ") for column in columns)]]
    cells += [
        [escape_controls(name), *(cell(row[c], c) for c in columns)] for name, row in rows.items()
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells
    )


def _size(part: dict[str, Any]) -> str:
    size = f"{part['rows']:,} rows"
    if part["tokens"] is not None:
        size += f", {part['tokens']:,} tokens"
    known = [kind for kind in ("real", "scored") if part[f"{kind}_tokens"] is not None]
    counts = ", ".join(f"{part[f'{kind}_tokens']:,} {kind}" for kind in known)
    return f"{size} ({counts})" if counts else size


def _exclusions_text(exclusions: list[dict[str, Any]]) -> str:
    lines = []
    for each in exclusions:
        documents = f"{each['documents']:,} document{'' if each['documents'] == 1 else 's'}"
        lines.append(
            f"excluded from step {each['step']:,}: {documents} of {escape_controls(each['source'])}"
        )
    return "\n".join(lines)


def _phase_text(report: dict[str, Any]) -> str:
    lines = []
    for name, source in report["sources"].items():
        phase = source["phase"]
        epoch = f"epoch {phase['finished_epochs'] or 0:,}"
        if phase["start"] == "anew":
            text = "starts anew, because its data is new"
        elif phase["start"] == "goes on":
            text = "goes on in its own order"
        elif phase["unread_tokens"]:
            amount = f"{phase['unread_tokens']:,} tokens ({phase['unread_share']:.1%})"
            text = f"reads the unread rest of {epoch}: {amount}"
        else:
            text = f"has no unread rest, and begins {epoch}"
        lines.append(f"{escape_controls(name)}: {text}")
    lines += [f"{escape_controls(name)}: retired" for name in report["after"]["retired"]]
    return "\n".join(lines)


def _with_any(rows: dict[str, dict[str, Any]], *columns: str) -> list[str]:
    """Returns those of some columns that are not zero in every row."""
    return [column for column in columns if any(row[column] for row in rows.values())]


def _report_text(report: dict[str, Any], hosts: int | None) -> str:
    sources = report["sources"]
    gives = [*_GIVES, *_with_any(sources, "excluded_tokens")]
    after, whole = report["after"], "this phase" if report["after"] else "whole run"
    if (steps := report["steps"]) is None:
        size = "infinite"
    else:
        size = (f"to step {steps:,}" if after else f"{steps:,} steps") + f", {_size(report)}"
    if after:
        size = f"after step {after['step']:,} and {after['tokens']:,} tokens: {size}"
    parts = [
        size,
        _table("source", sources, [*_HOLDS, *_with_any(sources, *_LEFT_OUT)]),
        *([_phase_text(report)] if after else []),
        _table(whole, sources, gives),
    ]
    if len(report["stages"]) > 1:
        for stage in report["stages"]:
            title = f"{'ramp ' if stage['ramp'] else ''}from step {stage['start']:,}"
            parts.append(_table(title, stage["sources"], gives))
    if report["exclusions"]:
        parts.append(_exclusions_text(report["exclusions"]))
    if evals := report["evals"]:
        counts = {n: [each["tokens"] for each in e["sources"].values()] for n, e in evals.items()}
        tokens = {name: None if None in each else sum(each) for name, each in counts.items()}
        rows = {name: {**facts, "tokens": tokens[name]} for name, facts in evals.items()}
        parts.append(_table("evaluation", rows, ("rows", "tokens", "steps")))
    notes = [f"warning: {escape_controls(text)}" for text in report["warnings"]]
    notes += [f"error: {escape_controls(text)}" for text in report["errors"]]
    if hosts and not report["errors"]:
        notes.append(f"ok: every batch divides among {hosts} hosts")
    if report.get("resume", {}).get("ok"):
        notes.append(f"ok: this file can continue the run from step {report['resume']['step']:,}")
    if report["reweights"]:
        notes.append(f"The counts follow the state's reweights: {report['reweights']:,}.")
    return "\n\n".join([*parts, "\n".join(notes)]).rstrip()
