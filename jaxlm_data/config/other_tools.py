"""The keys `megatron` and `cerebras`: other tools' exact orders."""

from collections.abc import Mapping

from jaxlm_data.compat.cerebras import from_cerebras
from jaxlm_data.compat.megatron import from_megatron
from jaxlm_data.compat.megatron_args import PARTS
from jaxlm_data.compat.replayed import Replayed
from jaxlm_data.config import blends, schema
from jaxlm_data.config.keys import Defaults
from jaxlm_data.config.leaves import Opener
from jaxlm_data.config.run import Leaf
from jaxlm_data.rows.base import Rows

MEGATRON_KEYS = {"megatron", "length", "segments", "storage_options"}
_NOT_WITH_CEREBRAS = ("order", "size", "max_epochs", "weights", "weights_by", "stages_by_row")


def megatron(
    source: schema.Source, opener: Opener, defaults: Defaults, is_eval: bool, flags: frozenset[str]
) -> tuple[Rows, dict[str, Leaf]]:
    """Returns the rows, and their leaves by name. A lone prefix has the name ""."""
    keys, length = source.megatron, defaults.take("length")
    assert keys is not None
    if length is None:
        raise ValueError("length is missing. Give it here, or at the top of the file.")
    part = keys.part or ("valid" if is_eval else "train")
    given = source.given("segments", "storage_options")
    if keys.seed is None and source.seed is not None:  # else it is Megatron's, and not the run's
        given["seed"] = defaults.take("seed")
    elif keys.seed is None:
        defaults.pass_over("seed")
    given |= keys.given(*schema.Megatron.model_fields.keys() - {"part"})
    given.setdefault("segments", "segments" in flags)
    given.setdefault("data_path", "")  # a null is refused as empty
    parts = from_megatron(length=length, only=part, root=opener.folder, cache=opener.cache, **given)
    rows = parts[PARTS.index(part)]
    if rows is None:
        raise ValueError(f"The {part} part is empty. Give it data, a share in split, and samples.")
    tokenizer = opener.tokenizer(defaults)
    if not isinstance(rows, Replayed):
        return rows, {"": Leaf(rows, rows, tokenizer)}
    sources = rows.source_draws(0)
    return rows, {name or "": Leaf(each, each, tokenizer) for name, each, _ in sources}


def cerebras(
    blend: schema.Blend, sources: Mapping[str, Rows], defaults: Defaults, opener: Opener
) -> Rows:
    assert blend.cerebras is not None
    for key in (*_NOT_WITH_CEREBRAS, "stages"):
        if getattr(blend, key, None) is not None:
            raise ValueError(
                f"{key} does not apply beside cerebras, which decides the order and the size. "
                f"Make this mixture a source of another, and give {key} there."
            )
    if limits := blends.limits(blend):
        raise ValueError(
            f"max_epochs does not apply to {list(limits)}, since cerebras decides their epochs."
        )
    weights = {n: s.weight for n, s in (blend.sources or {}).items() if s.weight is not None}
    options = blend.cerebras.given("interleave", "seed") | blend.given("leaf")
    if "seed" in options and not blend.cerebras.interleave:
        raise ValueError("cerebras.seed has no effect without interleave: true. Leave it out.")
    if "seed" not in options and blend.cerebras.interleave:
        options["seed"] = defaults.take("seed")
    return from_cerebras(sources, weights, cache=opener.cache, **options)
