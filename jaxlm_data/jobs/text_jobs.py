"""The jobs that `prepare` runs: how their input is divided, and what names them in a folder."""

import functools
from typing import Any

from jaxlm_data.jobs.encode import Encoder
from jaxlm_data.jobs.marks import code_digest
from jaxlm_data.jobs.output import Output, narrowest
from jaxlm_data.jobs.recheck import is_reproduced
from jaxlm_data.jobs.run import Job
from jaxlm_data.text.custom import Custom
from jaxlm_data.text.inputs import grouped
from jaxlm_data.text.options import TaskOptions
from jaxlm_data.text.recipe import Recipe
from jaxlm_data.text.records import Reader, ReadOptions
from jaxlm_data.text.tasks.tokens import Function
from jaxlm_data.text.tokenizers import kept_files

# Raise this whenever the same input and options give other shards, so that no job keeps old ones.
_RULES = 2


def text_jobs(
    options: TaskOptions, reader: Reader, recipe: Recipe, output: Output, shard_size: int
) -> dict[str, Job]:
    """Returns a job for each subfolder."""
    # Small inputs are cut finer, so that they too are spread over workers.
    total = sum(file.size for file in reader.files)
    group_size = min(shard_size, max(1 << 20, total // 16))
    groups = grouped(reader.cut(group_size), group_size) or [[]]

    tokenizer = recipe.encoding.tokenizer
    assets = recipe.assets() | kept_files(tokenizer)
    described = _tokenizer_record(recipe, options.lowercase, list(assets))
    notes: dict[str, Any] = {"holds": "corpus", "placeholders": True}
    if tokenizer.kind:
        notes["tokenizer"] = described
    if options.kept:
        notes["metadata"] = list(options.kept)
    dtype = narrowest((described["vocab_size"] or 2**31) - 1)
    output = Output(output.name, output.settings | {"dtype": dtype})

    first = next(iter(recipe.outputs.values()))
    function = first.function if isinstance(first, Function) else None
    own_class = type(tokenizer.inner if isinstance(tokenizer, Custom) else tokenizer)
    is_ours = own_class.__module__.startswith("jaxlm_data.")
    code = [function, None if is_ours else own_class]
    # This names the job in its folder. With any change, an interrupted job cannot be finished.
    identity = [
        _RULES,
        reader.identity,
        _option_values(options, reader.options, group_size),
        [tokenizer.sample_ids(), tokenizer.config(), str(assets.get("labels.json"))],
        code_digest(_encoding_values(options, recipe) | first.identity(recipe.encoding)),
    ]

    jobs = {}
    for name, task in recipe.outputs.items():
        encoder = Encoder(reader, groups, task, recipe.encoding, options.kept)
        job = Job(output, len(groups), encoder.fill, identity, reader.paths, notes, assets, code)
        job.dated_fill = encoder.fill_as_begun_at
        if function is not None or not is_ours:
            job.is_reproduced = functools.partial(is_reproduced, encoder)
        jobs[name] = job
    return jobs


def _tokenizer_record(recipe: Recipe, lowercase: bool, files: list[str]) -> dict[str, Any]:
    tokenizer, bos, eos = recipe.encoding.tokenizer, recipe.encoding.bos, recipe.encoding.eos
    added = [bos or 0, eos or 0, *(i for task in recipe.outputs.values() for i in task.own_ids)]
    vocab_size = tokenizer.vocab_size and max(tokenizer.vocab_size, max(added) + 1)
    record = tokenizer.record() | {
        "vocab_size": vocab_size,
        "eos_id": eos,
        "lowercase": bool(lowercase),
        "files": files,  # so that a conversion carries the labels too
    }
    return record if bos is None else record | {"bos_id": bos}


def _option_values(options: TaskOptions, reading: ReadOptions, group_size: int) -> list[object]:
    """Returns the options that decide the output, but for those that the manifest holds."""
    return [
        *(options.task, options.fields.names),
        *(reading.format, reading.documents, reading.encoding, reading.skip_bad),
        *(options.last_turn, options.roles, list(options.train_on), group_size),
    ]


def _encoding_values(options: TaskOptions, recipe: Recipe) -> dict[str, object]:
    """Returns the other options, whose values need not be JSON."""
    return {
        "prompt": options.prompt,
        "ignore": options.ignored,
        "parses": recipe.encoding.parses,
        "variables": options.template_variables,
        "markers": [recipe.encoding.bos, recipe.encoding.eos],
    }
