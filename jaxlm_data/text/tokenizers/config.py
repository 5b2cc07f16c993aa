"""What the files beside a tokenizer's own say about it, read as transformers reads them.

A model's EOS, added tokens and chat templates are spread over seven files, which may disagree,
and transformers' class for the tokenizer supplies what they all leave out. To give the same ids
without transformers, this module follows its precedence and lists its classes' defaults.
"""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxlm_data.errors import DataError
from jaxlm_data.io.text import parse_json
from jaxlm_data.text.inputs.base import whole_text

Json = dict[str, Any]

CONFIG = "tokenizer_config.json"
# The files that may define a tokenizer, best first, and those that are read beside that one.
DEFINITIONS = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.txt")
COMPANIONS = (
    CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
FLAGS = ("single_word", "lstrip", "rstrip", "normalized")
_NAMES = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))

# The named tokens that transformers' classes have when no file says otherwise, in `_NAMES`' order.
_END = "<|endoftext|>"
_BERT = (None, None, "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]")
_ROBERTA = ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>")
_DEFAULTS: dict[str, tuple[str | None, ...]] = {
    "bart": _ROBERTA,
    "bert": _BERT,
    "distilbert": _BERT,
    "electra": _BERT,
    "gemma": ("<bos>", "<eos>", "<unk>", None, "<pad>", None, "<mask>"),
    "gpt2": (_END, _END, _END),
    "gptneox": (_END, _END, _END, None, "<|padding|>"),
    "llama": ("<s>", "</s>", "<unk>"),
    "qwen2": (None, _END, _END, None, _END),
    "roberta": _ROBERTA,
    "t5": (None, "</s>", "<unk>", None, "<pad>"),
    "xlmroberta": _ROBERTA,
}


@dataclasses.dataclass
class TokenizerConfig:
    """What tokenizer_config.json and its companions say, taken together.

    Attributes:
        options: tokenizer_config.json itself.
        family: transformers' class for the tokenizer, as in "xlmroberta".
        model_type: That of the model's config.json.
        named: The tokens that the files name, as in {"eos_token": "</s>"}.
        added: Entries as in a tokenizer.json's `added_tokens`, in the order of their ids.
        special: More entries, for the tokens that are only named.
    """

    options: Json = dataclasses.field(default_factory=dict)
    family: str = ""
    model_type: str = ""
    named: dict[str, str] = dataclasses.field(default_factory=dict)
    added: list[Json] = dataclasses.field(default_factory=list)
    special: list[Json] = dataclasses.field(default_factory=list)
    chat_templates: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def beside(cls, path: str) -> "TokenizerConfig":
        folder = Path(path).parent
        try:
            config = _read(folder)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            if isinstance(error, DataError):
                raise
            raise DataError(
                f"The tokenizer_config.json or another file beside {path} is not as transformers "
                f"writes it ({error!r}). Save the tokenizer again."
            ) from error
        own = folder / "tokenizer.json"
        if path.endswith(".json") and own.exists() and not own.samefile(path):
            # The files describe that other tokenizer, so they must not change this one's ids.
            return cls(named=config.named, chat_templates=config.chat_templates)
        return config

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "TokenizerConfig":
        """Reads what `config_json` wrote. The tokenizer's other files have its tokens already."""
        options = parse_json(files.get(CONFIG, b"{}"), CONFIG, "Restore it.", dict)
        named = {k: v for k, v in options.items() if k.endswith("_token") and isinstance(v, str)}
        templates = templates_by_name(options.get("chat_template"))
        return cls(options, named=named, chat_templates=templates)

    def defaults(self) -> dict[str, str]:
        """Returns the named tokens of the tokenizer's class that the files do not set."""
        usual = zip(_NAMES, _DEFAULTS.get(self.family, ()), strict=False)
        return {key: token for key, token in usual if token and key not in self.options}


def config_json(named: Mapping[str, str], templates: Mapping[str, str]) -> Json:
    """Returns named tokens and chat templates as transformers writes them."""
    listed = [{"name": name, "template": template} for name, template in templates.items()]
    chat = templates["default"] if list(templates) == ["default"] else listed
    return {**named, "chat_template": chat} if templates else dict(named)


def templates_by_name(value: object) -> dict[str, str]:
    """Returns the templates of a `chat_template`: one string, a dict, or a list of named ones."""
    if isinstance(value, str):
        return {"default": value} if value else {}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list):
        return {each["name"]: each["template"] for each in value}
    return {}


def added_token(token: str | Json, special: bool) -> Json:
    """Returns an entry for `added_tokens`, less its id."""
    given: Json = {"content": token} if isinstance(token, str) else token
    special = special or bool(given.get("special"))
    flags = dict.fromkeys(FLAGS, False) | {"normalized": not special}
    flags |= {flag: bool(given[flag]) for flag in FLAGS if flag in given}
    return {"content": given["content"], **flags, "special": special}


def _read(folder: Path) -> TokenizerConfig:
    options = _read_object(folder / CONFIG)
    listed = options.get("added_tokens_decoder")
    if listed is None:  # only then does transformers read the older files
        options |= _read_object(folder / "special_tokens_map.json")
        ids = _read_object(folder / "added_tokens.json")
        listed = {number: token for token, number in ids.items()}

    keys = [*_NAMES, *(key for key in options if key.endswith("_token"))]
    named = {key: options[key] for key in keys if isinstance(options.get(key), str | dict)}
    extra = options.get("extra_special_tokens") or []
    if isinstance(extra, dict):
        named, extra = named | extra, []
    extra = extra or options.get("additional_special_tokens") or []
    special = [added_token(token, True) for token in [*named.values(), *extra] if token]
    names = {token["content"] for token in special}
    added = []
    for number in sorted(listed, key=int):
        content = added_token(listed[number], False)["content"]
        added.append(added_token(listed[number], content in names) | {"id": int(number)})

    model: Json = {}
    with contextlib.suppress(DataError):  # anyone may have a file of this name
        model = _read_object(folder / "config.json")
    model_type = str(model.get("model_type") or "")
    family = str(options.get("tokenizer_class") or model.get("tokenizer_class") or model_type)
    family = family.removesuffix("Fast").removesuffix("Tokenizer")
    return TokenizerConfig(
        options,
        family.lower().replace("-", "").replace("_", ""),
        model_type,
        {key: added_token(token, True)["content"] for key, token in named.items()},
        added,
        special,
        _chat_templates(folder, options),
    )


def _chat_templates(folder: Path, options: Json) -> dict[str, str]:
    paths = {"default": folder / "chat_template.jinja"}
    paths |= {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    return (
        {name: whole_text(path) for name, path in paths.items() if path.exists()}
        or templates_by_name(options.get("chat_template"))
        or templates_by_name(_read_object(folder / "chat_template.json").get("chat_template"))
    )


def _read_object(path: Path) -> Json:
    """Returns the object in a file, or an empty one if there is no such file."""
    if not path.exists():
        return {}
    return parse_json(whole_text(path), path, "Fix it or fetch it again.", dict)


# A `vocab.txt` or a `.model` does not say how text is split, or how pieces are numbered: a class of
# transformers does, in code. So those files are read only for classes whose ids we are known to
# match. A `tokenizer.json` says it all, unless its class is written in Python and does not use it.
# These are names of classes or of model types, as `TokenizerConfig.family` spells them.
_GENERIC = "pretrained tokenizersbackend"
_WORD_PIECE = f"""{_GENERIC} bert convbert distilbert dprcontextencoder dprquestionencoder electra
    ernie layoutlm lxmert megatronbert mobilebert nomicbert squeezebert"""
_SENTENCEPIECE = f"{_GENERIC} bertgeneration gemma gemma2 llama mistral mixtral mt5 t5"
_IN_PYTHON = """bartpho bertgeneration bertjapanese bertweet biogpt blenderbotsmall byt5 canine clvp
    cpm cpmant ctrl dia esm flaubert fsmt gptneoxjapanese gptsw3 m2m100 marian mgpstr myt5 perceiver
    phobert plbart prophetnet rocbert roformer siglip speech2text speecht5 tapas vits wav2vec2
    wav2vec2ctc wav2vec2phonemectc xlm"""


def check_word_piece(name: str, config: TokenizerConfig) -> None:
    _check_class(name, config, config.family in ("", *_WORD_PIECE.split()))


def check_sentencepiece(name: str, config: TokenizerConfig) -> None:
    _check_class(name, config, config.family in ("", *_SENTENCEPIECE.split()))


def check_tokenizer_json(name: str, config: TokenizerConfig) -> None:
    _check_class(name, config, config.family not in _IN_PYTHON.split())


def _check_class(name: str, config: TokenizerConfig, is_matched: bool) -> None:
    code = config.options.get("auto_map")  # names a class in the model's own repository
    has_code = isinstance(code, list) or (isinstance(code, dict) and "AutoTokenizer" in code)
    if has_code or not is_matched:
        kind = config.options.get("tokenizer_class") or config.family or "its own"
        raise DataError(
            f"The tokenizer {name} has the class {kind}, whose ids only transformers can give. "
            "Pass the object that transformers.AutoTokenizer.from_pretrained returns, or on the "
            "command line module:name for it."
        )
