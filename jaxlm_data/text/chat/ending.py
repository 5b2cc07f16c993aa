"""How a prompt ends. An answer there is most often the gold one, which the model must not see.

So such a prompt is refused, unless the user has the answer left out, or left open for the model to
go on with.
"""

from jaxlm_data.checks import how_to_ignore
from jaxlm_data.errors import spell
from jaxlm_data.text.chat.turns import Message, is_answer, role_of
from jaxlm_data.text.fields import Fields, name_in, values_in
from jaxlm_data.text.inputs.base import Unhonoured

_LAST_ANSWER = "last_answer"  # what `ignore=` calls the answer at a prompt's end


def drop_answers(
    fields: Fields, record: dict[str, object], messages: list[Message], may_score: list[bool]
) -> None:
    """Removes the answers at the end of `messages`, with their flags, if they are ignored."""
    if _LAST_ANSWER in fields.ignored:
        _check_kept_answer(fields, record)
        while _is_answered(messages):
            del messages[-1], may_score[-1]


def _check_kept_answer(fields: Fields, record: dict[str, object]) -> None:
    """A path such as "messages.-1.content" finds the question in a chat that has no answer."""
    name = name_in(record, fields.names[0])
    for last in values_in(record, [f"{name}.-1"]).values():
        paths = [path for path in fields.named if path.startswith(f"{name}.-")]
        if paths and not is_answer(role_of(last)):
            raise Unhonoured(
                f"the chat ends in no answer, so {spell('keep', min(paths))} would store another "
                f"turn than was meant. Remove such chats, or give {spell('keep', name)} to store "
                "all the turns."
            )


def is_open(messages: list[Message], continues: object) -> bool:
    """Whether the model is to go on with the last turn. Raises for an answer that it is not to."""
    if not _is_answered(messages):
        return False
    remedy = f"To leave it out, {how_to_ignore(_LAST_ANSWER)}."
    if continues is not True:
        raise Unhonoured(
            f"the prompt ends in an answer, which the model would see. {remedy} If the model is to "
            f"go on with it, set continue_final_message to true in {spell('template_variables')} "
            "or in the record's 'chat_template_kwargs'."
        )
    if "tool_calls" in messages[-1]:
        raise Unhonoured(f"the prompt ends in a tool call, which cannot be left open. {remedy}")
    return True


def _is_answered(messages: list[Message]) -> bool:
    return bool(messages) and is_answer(messages[-1]["role"])
