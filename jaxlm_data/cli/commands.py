"""Each command calls one function, prints its result, and returns the exit status."""

import json
from collections.abc import Sequence
from typing import Any

import jaxlm_data as jd
from jaxlm_data.terminal import inert

_CORPUS_OPTIONS = ("dtype", "key", "eos_id", "bos_id", "cache")


def _taken(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _written(folder: str, manifest: dict[str, Any] | None) -> int:
    if manifest is None:
        print(f"This part of {inert(folder)} is done. The last part writes the manifest.")
        return 0
    keys = ("tokens", "documents", "rows", "skipped_bad", "skipped_empty")
    counts = [f"{manifest[key]:,} {key.replace('_', ' ')}" for key in keys if manifest.get(key)]
    print(f"{inert(folder)}: {', '.join(counts)}; shards: {len(manifest['shards'])}")
    return 0


def prepare(
    inputs: list[str], out: str | None = None, tokenizer: str | None = None, **options: Any
) -> int:
    if "role" in options:
        options["roles"] = {name: ends for name, *ends in options.pop("role")}
    if "template_variable" in options:
        options["template_variables"] = dict(options.pop("template_variable"))
    if out is None and "preview" not in options:
        raise ValueError("Give --out DIR, or --preview N to write nothing.")
    manifest = jd.prepare(inputs, out, tokenizer, **options)
    return 0 if "preview" in options else _written(str(out), manifest)


def convert(source: str, destination: str, to: str = "array_record", **options: Any) -> int:
    from jaxlm_data.inspect.files import open_any

    reading, code = _taken(options, *_CORPUS_OPTIONS), _taken(options, "allow_code")
    if not source.endswith((".yaml", ".yml")):
        return _written(
            destination, jd.write(open_any(source, **reading), destination, to, **options)
        )
    if reading:
        raise ValueError(f"With a config, {', '.join(reading)} belongs in the file.")
    return _written(
        destination, jd.write(jd.load_config(source, **code).rows, destination, to, **options)
    )


def info(paths: list[str], as_json: bool = False, **options: Any) -> int:
    facts = jd.info(paths, **options)
    if as_json:
        print(json.dumps(facts, indent=1))
        return 0
    for name, value in facts.items():
        print(f"{name + ':':<11}{_cell(', '.join(value) if isinstance(value, list) else value)}")
    return 0


def verify(paths: list[str], **options: Any) -> int:
    problems = jd.verify(paths, **options)
    print("\n".join(map(inert, problems)) or "ok: every file was read, and none is bad")
    return 1 if problems else 0


def plan(config: str, as_json: bool = False, plot: str | None = None, **options: Any) -> int:
    from jaxlm_data.text.inputs import whole_text

    if path := options.get("resume"):
        text = whole_text(path)
        try:
            options["resume"] = json.loads(text) or {}
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not a state: it is not JSON ({error}).") from error
    loaded = jd.load_config(config, **_taken(options, "allow_code"))
    report = jd.plan(loaded, **options)
    if plot:
        from jaxlm_data.inspect.plot import plot as draw

        draw(loaded, report, plot)
    print(json.dumps(report, indent=1) if as_json else _report_text(report, options.get("hosts")))
    return 1 if report["errors"] else 0


def show(config: str, **options: Any) -> int:
    print(jd.show(jd.load_config(config, **_taken(options, "allow_code")), **options))
    return 0


def find(config: str, as_json: bool = False, save: str | None = None, **options: Any) -> int:
    from jaxlm_data.config.exclusions import check_destination, save_documents
    from jaxlm_data.text.inputs import whole_text

    phrases = list(_taken(options, "phrase", "ids").values())
    if path := options.pop("phrases", None):
        phrases += [line.strip() for line in whole_text(path).split("\n") if line.strip()]
    if not phrases:
        raise ValueError("Give a phrase, --ids, or --phrases with a file that has some.")
    if save:
        check_destination(save)
    found = jd.find(jd.load_config(config, **_taken(options, "allow_code")), phrases, **options)
    if as_json:
        print(
            json.dumps(
                [each | {"phrases": [phrases[i] for i in each["phrases"]]} for each in found]
            )
        )
    else:
        print("\n".join(_found_text(each, phrases) for each in found) or "No document has it.")
    if save:
        save_documents(save, found)
    return 0


def _found_text(found: dict[str, Any], phrases: list[Any]) -> str:
    place = f"document {found['document']}"
    if found["tokens"]:
        place = "tokens [{}, {})".format(*found["tokens"])
    lines = [f"source {inert(found['source'])}, {place}"]
    lines += [f"  has {inert(str(phrases[i]))}" for i in found["phrases"] if len(phrases) > 1]
    lines += [f"  step {step}, row {row}" for step, row in found["seen"]] or ["  in no such step"]
    return "\n".join(lines)


def _cell(value: Any, column: str = "") -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.2%}" if column in ("share", "padding") else f"{value:,.2f}"
    return f"{value:,}" if isinstance(value, int) else inert(value)


def _table(title: str, rows: dict[str, dict[str, Any]], columns: Sequence[str]) -> str:
    cells = [[title, *columns]]
    cells += [[inert(name), *(_cell(row[c], c) for c in columns)] for name, row in rows.items()]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells
    )


def _report_text(report: dict[str, Any], hosts: int | None) -> str:
    size = f"{_cell(report['steps'])} steps, {_cell(report['rows'])} rows"
    columns = ("kind", "rows", "tokens", "share", "drawn", "epochs", "padding")
    parts = [
        "endless" if report["steps"] is None else size,
        _table("source", report["sources"], columns),
    ]
    for stage in report["stages"] if len(report["stages"]) > 1 else ():
        parts.append(_table(f"from step {stage['start']:,}", stage["sources"], columns[3:6]))
    if evals := report["evals"]:
        tokens = {n: sum(s["tokens"] for s in e["sources"].values()) for n, e in evals.items()}
        rows = {name: {**facts, "tokens": tokens[name]} for name, facts in evals.items()}
        parts.append(_table("evaluation", rows, ("rows", "tokens", "steps")))
    notes = [
        f"{kind}: {inert(text)}" for kind in ("warning", "error") for text in report[f"{kind}s"]
    ]
    if hosts and not report["errors"]:
        notes.append(f"ok: every batch divides among {hosts} hosts")
    if report.get("resume", {}).get("ok"):
        notes.append(f"ok: this file can continue the run from step {report['resume']['step']:,}")
    return "\n\n".join([*parts, "\n".join(notes)]).rstrip()
