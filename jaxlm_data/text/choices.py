"""The words that `prepare`'s options may have, for the function to check and the command to list.

The command builds its help from these before it has imported NumPy, so nothing is imported here.
"""

from typing import NamedTuple


class TaskSummary(NamedTuple):
    fields: tuple[str, ...]  # those that it reads, unless the user names others
    about: str


TASKS = {
    "text": TaskSummary(("text",), "plain text, for pretraining (the default)"),
    "pairs": TaskSummary(("input", "target"), "encoder input and decoder target"),
    "completion": TaskSummary(("prompt", "completion"), "the loss is on the completion"),
    "chat": TaskSummary(("messages",), "the loss is on the assistant's turns"),
    "preference": TaskSummary(("prompt", "chosen", "rejected"), "two answers, for DPO"),
    "prompt": TaskSummary(("prompt",), "a text or chat for a model to go on from"),
    "fim": TaskSummary(("text",), "fill-in-the-middle"),
    "tags": TaskSummary(("words", "spans"), "a label for each word, as in NER"),
    "tokens": TaskSummary(("input_ids",), "records that are tokenized already"),
}
SPECIAL_TOKENS = ("text", "parse")
DOCUMENTS = ("file", "paragraph", "line")
INPUT_FORMATS = (
    *("text", "jsonl", "json", "csv", "tsv", "conll"),
    *("parquet", "arrow", "array_record", "tfrecord"),
)
CORPUS_FORMATS = ("hdf5", "array_record")
TEXT_FORMATS = ("jsonl", "tsv")  # in which rows can be written too
