"""Which of transformers' tokenizer classes give the ids that their files alone do.

A `vocab.txt` or a `.model` does not say how text is split, or how pieces are numbered: the class
does, in code. So those are read only for classes that were compared with transformers. A
`tokenizer.json` says it all, unless its class is written in Python and does not use it.

Names are those of classes or of model types, as `TokenizerConfig.family` spells them.
"""

from jaxlm_data.errors import DataError
from jaxlm_data.text.tokenizer_config import TokenizerConfig

_GENERIC = "pretrained tokenizersbackend"
_WORD_PIECE = f"""{_GENERIC} bert convbert distilbert dprcontextencoder dprquestionencoder electra
    ernie layoutlm lxmert megatronbert mobilebert nomicbert squeezebert"""
_SENTENCEPIECE = f"{_GENERIC} bertgeneration gemma gemma2 llama mistral mixtral mt5 t5"
_IN_PYTHON = """bartpho bertgeneration bertjapanese bertweet biogpt blenderbotsmall byt5 canine clvp
    cpm cpmant ctrl dia esm flaubert fsmt gptneoxjapanese gptsw3 m2m100 marian mgpstr myt5 perceiver
    phobert plbart prophetnet rocbert roformer siglip speech2text speecht5 tapas vits wav2vec2
    wav2vec2ctc wav2vec2phonemectc xlm"""


def check_word_piece(name: str, config: TokenizerConfig) -> None:
    _check(name, config, config.family in ("", *_WORD_PIECE.split()))


def check_sentencepiece(name: str, config: TokenizerConfig) -> None:
    _check(name, config, config.family in ("", *_SENTENCEPIECE.split()))


def check_tokenizer_json(name: str, config: TokenizerConfig) -> None:
    _check(name, config, config.family not in _IN_PYTHON.split())


def _check(name: str, config: TokenizerConfig, is_matched: bool) -> None:
    code = config.options.get("auto_map")  # names a class in the model's own repository
    has_code = isinstance(code, list) or (isinstance(code, dict) and "AutoTokenizer" in code)
    if has_code or not is_matched:
        kind = config.options.get("tokenizer_class") or config.family or "its own"
        raise DataError(
            f"The tokenizer {name} has the class {kind}, whose ids only transformers can give. "
            "Pass the object that transformers.AutoTokenizer.from_pretrained returns, or on the "
            "command line module:name for it."
        )
