"""The commands. Each calls one function of the library, prints its result, and returns a status.

A flag has its argument's name, and one that was not given is left out. So most options are passed
on without being named here, and have the function's defaults.
"""

import json
from typing import Any

import jaxlm_data as jd
from jaxlm_data.inspect.tables import cell
from jaxlm_data.io.text import parse_json
from jaxlm_data.terminal import escape_controls
from jaxlm_data.text.inputs.base import whole_text

_CORPUS_OPTIONS = ("dtype", "key", "eos_id", "bos_id", "ignore", "cache")


def prepare(
    inputs: list[str], out: str | None = None, tokenizer: str | None = None, **options: Any
) -> int:
    if "roles" in options:
        options["roles"] = {name: ends for name, *ends in options["roles"]}
    if "template_variables" in options:
        options["template_variables"] = dict(options["template_variables"])
    if out is None and "preview" not in options:
        raise ValueError("Give --out DIR, or --preview N to write nothing.")
    manifest = jd.prepare(inputs, out, tokenizer, **options)
    return 0 if "preview" in options else _report_written(str(out), manifest)


def convert(source: str, destination: str, to: str = "array_record", **options: Any) -> int:
    from jaxlm_data.inspect.files import open_any

    reading, code = _pop(options, *_CORPUS_OPTIONS), _pop(options, "allow_code")
    if not source.endswith((".yaml", ".yml")):
        manifest = jd.write(open_any(source, **reading), destination, to, **options)
    elif reading:
        raise ValueError(f"With a config, {', '.join(reading)} belongs in the file.")
    else:
        manifest = jd.write(jd.load_config(source, **code).rows, destination, to, **options)
    return _report_written(destination, manifest)


def info(paths: list[str], as_json: bool = False, **options: Any) -> int:
    facts = jd.info(paths, **options)
    if as_json:
        print(json.dumps(facts, indent=1))
        return 0
    for name, value in facts.items():
        if isinstance(value, list | dict):  # the names of columns or of metadata
            value = ", ".join(value)
        print(f"{name + ':':<11}{cell(value)}")
    return 0


def verify(paths: list[str], **options: Any) -> int:
    problems = jd.verify(paths, **options)
    print("\n".join(map(escape_controls, problems)) or "ok: every file was read, and none is bad")
    return 1 if problems else 0


def plan(config: str, as_json: bool = False, plot: str | None = None, **options: Any) -> int:
    _read_state(options, "resume")
    loaded = jd.load_config(config, **_pop(options, "allow_code"))
    report = jd.plan(loaded, data_card=as_json, **options)
    if plot:
        from jaxlm_data.inspect.plan import plot as draw

        state = options["resume"] if report["reweights"] else None
        draw(loaded.schedule.replay(state) if state else loaded.schedule, plot)
    print(json.dumps(report, indent=1) if as_json else report)
    return 1 if report["errors"] else 0


def seen(config: str, out: str, **options: Any) -> int:
    from jaxlm_data.feed.seen import check_destination

    _read_state(options, "state")
    schedule = jd.load_config(config, allow_missing=True, **_pop(options, "allow_code")).schedule
    check_destination(out, schedule.after)
    done = schedule.seen(options["state"] or {})
    done.save(out)
    print(
        f"{escape_controls(out)}: a config with this file as `after` goes on at step {done.step:,}"
    )
    return 0


def show(config: str, **options: Any) -> int:
    _read_state(options, "state")
    print(jd.show(jd.load_config(config, **_pop(options, "allow_code")), **options))
    return 0


def find(config: str, as_json: bool = False, save: str | None = None, **options: Any) -> int:
    from jaxlm_data.config.documents import check_destination, save_documents

    _read_state(options, "state")
    phrases = list(_pop(options, "phrase", "ids").values())
    if path := options.pop("phrases", None):
        phrases += [line.strip() for line in whole_text(path).split("\n") if line.strip()]
    if not phrases:
        raise ValueError("Give a phrase, --ids, or --phrases with a file that has some.")
    if save:
        check_destination(save)
    loaded = jd.load_config(config, **_pop(options, "allow_code"))
    found = jd.find(loaded, phrases, **options)
    if as_json:
        spelled = [each | {"phrases": [phrases[i] for i in each["phrases"]]} for each in found]
        print(json.dumps(spelled))
    else:
        print("\n".join(_found_text(each, phrases) for each in found) or "No document has it.")
        if start := loaded.schedule.start:
            print(f"For the steps before {start:,}, search with the earlier phase's config too.")
    if save:
        save_documents(save, found)
    return 0


def _pop(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _report_written(folder: str, manifest: dict[str, Any] | None) -> int:
    if manifest is None:
        print(f"This part of {escape_controls(folder)} is done. The last part writes the manifest.")
        return 0
    counts = [f"{manifest[k]:,} {k}" for k in ("tokens", "documents", "rows") if manifest.get(k)]
    kinds = ("skipped_bad", "skipped_empty")
    skipped = [f"{manifest[k]:,} {k.replace('_', ' ')}" for k in kinds if manifest.get(k)]
    empty = f" (empty ones stand for {' and '.join(skipped)} records)" if skipped else ""
    print(
        f"{escape_controls(folder)}: {', '.join(counts)}{empty}; shards: {len(manifest['shards'])}"
    )
    return 0


def _read_state(options: dict[str, Any], name: str) -> None:
    """Replaces the option's path, if it was given, by the state in that file."""

    if path := options.get(name):
        remedy = "Give a file that holds a loader's state."
        options[name] = parse_json(whole_text(path), path, remedy) or {}


def _found_text(found: dict[str, Any], phrases: list[Any]) -> str:
    place = f"document {found['document']}"
    if found["tokens"]:
        place = "tokens [{}, {})".format(*found["tokens"])
    lines = [f"source {escape_controls(found['source'])}, {place}"]
    if len(phrases) > 1:
        lines += [f"  has {escape_controls(str(phrases[i]))}" for i in found["phrases"]]
    lines += [f"  step {step}, row {row}" for step, row in found["seen"]] or ["  in no such step"]
    return "\n".join(lines)
