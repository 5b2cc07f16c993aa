"""Renders a conversation with a chat template, and finds the text to score.

That is each answer without its *header*, which is what the template would put in the prompt, were
the model asked for that turn.

A template is a program, and declares nothing: not whether it takes text or a list of parts, nor in
what form it wants a tool call, nor what it leaves out. All that is learned by rendering trial
turns, whose words end in 1729 so that they can be found in the output and nowhere else.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from jaxlm_data.checks import how_to_ignore
from jaxlm_data.errors import spell
from jaxlm_data.lazy import cached_property
from jaxlm_data.text.chat.conversation import content_as_text, text_parts
from jaxlm_data.text.chat.sandbox import Rendering, Template, TemplateFailure
from jaxlm_data.text.chat.turns import REASONING, Message
from jaxlm_data.text.encoder import Span
from jaxlm_data.text.fields import leaves
from jaxlm_data.text.inputs.base import BadRecord, Unhonoured
from jaxlm_data.text.tokenizers.base import BaseTokenizer

_QUESTION, _ANSWER = "Question1729", "Answer1729"
_THOUGHT = "Thought1729"
_NAMES, _ARGUMENTS = ("first1729", "second1729"), {"key1729": "value1729"}  # of trial calls
_OTHER_PART = {"type": "text", "text": "1729"}
_ENOUGH = 48  # characters at the end of a text, by which it is looked for
_BETWEEN_TAGS = re.compile(r"(?=[<\[])|(?<=[>\]\n])|\Z")
_FIRST_WORD = re.compile(r"\W*\w+")


class _CallForm(NamedTuple):
    """How a template takes a turn with tool calls.

    Most want {"type": "function", "function": {"name", "arguments"}}, with the arguments as an
    object. Given OpenAI's string of JSON they quote it again, and the model learns that. A few want
    the string, or no wrapper.
    """

    no_content: str | None = ""  # for a turn that has only calls
    is_bare: bool = False  # without the wrapper
    takes_text: bool = False  # for the arguments

    def adapt(self, message: Message) -> Message:
        calls = []
        for call in message["tool_calls"]:
            arguments = self._arguments(call["function"]["arguments"])
            function = call["function"] | {"arguments": arguments}
            outer = {key: value for key, value in call.items() if key != "function"}
            calls.append(outer | function if self.is_bare else call | {"function": function})
        return message | {"content": message.get("content") or self.no_content, "tool_calls": calls}

    def _arguments(self, given: object) -> object:
        value, text = given, given if isinstance(given, str) else None
        with contextlib.suppress(ValueError, RecursionError):
            while isinstance(value, str):  # public files have some that were quoted twice
                text, value = value, json.loads(value)
        if self.takes_text:
            return json.dumps(value, ensure_ascii=False, default=str) if text is None else text
        if isinstance(value, str):
            raise BadRecord(f"a call's arguments must be JSON, but are {given!r:.60}.")
        return value


def _find_call_form(render: Callable[[Message], str]) -> tuple[_CallForm, int | None]:
    """Takes a function that renders an answer, or gives "" if the template fails on it.

    Also returns how many calls of one turn the template writes whole, or None if no limit shows.
    """
    forms = itertools.starmap(
        _CallForm, itertools.product(("", None), (False, True), (False, True))
    )
    texts = {form: render(form.adapt(_trial_calls(1))) for form in forms}

    def merit(form: _CallForm) -> tuple[bool, bool, bool]:
        text = texts[form]
        is_garbled = repr(_ARGUMENTS) in text or '\\"key1729' in text  # Python's, or quoted twice
        return _NAMES[0] in text, "value1729" in text, not is_garbled

    form = max(texts, key=merit)  # the first of the best, so the usual form wins a tie
    if _NAMES[0] not in texts[form] or "value1729" not in texts[form]:
        return _CallForm(), 0 if texts[_CallForm()] else None
    both = render(form.adapt(_trial_calls(2)))
    return form, 1 if both and not all(name in both for name in _NAMES) else None


def _trial_calls(count: int) -> Message:
    """Returns an answer with one or two calls. Mistral's templates want ids of nine characters."""
    functions = [{"name": name, "arguments": _ARGUMENTS} for name in _NAMES[:count]]
    calls = [
        {"id": f"call1729{number}", "type": "function", "function": function}
        for number, function in enumerate(functions)
    ]
    return {"role": "assistant", "tool_calls": calls}


class Renderer:
    """A template with its variables, and what trial turns have shown about it.

    Attributes:
        ends_answers: Whether anything follows the last answer, within its turn, to end it.
    """

    def __init__(
        self, template: Template, variables: Mapping[str, Any], tokenizer: BaseTokenizer
    ) -> None:
        self.template, self._variables, self._tokenizer = template, variables, tokenizer
        self._trials: dict[str, str] = {}
        question, answer = _make_turn("user", _QUESTION), _make_turn("assistant", _ANSWER)

        # Whether content is text, a list of parts, or either.
        as_text = self._try_render([question, answer])
        as_parts = self._try_render([_in_parts(question), _in_parts(answer)])
        self._takes_text = _ANSWER in as_text
        self._takes_parts = as_parts == as_text or (not self._takes_text and _ANSWER in as_parts)

        # What ends an answer, at the end of the chat and before another turn.
        trial = self.adapt([question, answer])
        whole = self.render(trial, {})
        if _ANSWER not in whole.text or 1 not in whole.turns:
            raise TemplateFailure("it gives the assistant's answer no place of its own")
        before, _, after = whole.turn(1).partition(_ANSWER)
        self.ends_answers = bool(after.strip())
        marked = "".join(whole.text[slice(*span)] for span in whole.generated or ())
        self._unmarked_end = after.strip() if marked.rstrip().endswith(_ANSWER) else ""
        self._ends_earlier_answers = self.ends_answers
        with contextlib.suppress(TemplateFailure):
            longer = self.render([*trial, dict(trial[0])], {})
            self._ends_earlier_answers = bool(longer.turn(1).partition(_ANSWER)[2].strip())

        # The header is what the prompt for that answer adds after the question.
        start, prompt = whole.turns[1][0], self.render(trial[:1], {}, True).text
        self._header = prompt[start:] if prompt.startswith(whole.text[:start]) else ""
        shared = _header_length(self._header, before)
        unshared = self._header.partition("<think>")[0][shared:].strip()
        if not shared or (unshared and unshared in before[shared:]):  # no prompt, or another
            self._header = before.rstrip(" ")

    def _try_render(self, messages: list[Message]) -> str:
        try:
            return self.template.render(messages, self._variables).text
        except TemplateFailure:
            return ""

    def _try_answer(self, answer: Message, *later: Message) -> str:
        """Renders a trial answer to a question, or gives "" if the template fails on it."""
        key = json.dumps([answer, later])
        if key not in self._trials:
            turns = [_make_turn("user", _QUESTION), answer, *later]
            self._trials[key] = self._try_render(list(map(self._adapt_content, turns)))
        return self._trials[key]

    @cached_property
    def _calls(self) -> tuple[_CallForm, int | None]:
        return _find_call_form(self._try_answer)

    @property
    def most_calls(self) -> int | None:
        """How many calls of one turn the template writes, if it has a limit."""
        return self._calls[1]

    def writes_reasoning(self, is_inline: bool) -> bool:
        """Whether it writes that of a last answer, given within the content or beside it."""
        answer = _make_turn("assistant", _ANSWER) | dict.fromkeys(REASONING, _THOUGHT)
        if is_inline:
            answer = _make_turn("assistant", f"<think>\n{_THOUGHT}\n</think>\n\n{_ANSWER}")
        return _THOUGHT in self._try_answer(answer)

    def end_of_answer(self, has_calls: bool) -> str:
        """Returns the special token that would end a last answer if the chat went on, or ""."""
        answer, following = _make_turn("assistant", _ANSWER), _make_turn("user", _QUESTION)
        if has_calls:
            answer, following = (
                self._calls[0].adapt(answer | _trial_calls(1)),
                _make_turn("tool", "1"),
            )
        alone, longer = self._try_answer(answer), self._try_answer(answer, following)
        # What comes before the answer's end, such as its reasoning, may change as the chat goes on.
        tail = alone[alone.rfind(_ANSWER) :]
        return self._first_token(longer.partition(tail)[2]) if _ANSWER in tail else ""

    def _first_token(self, text: str) -> str:
        """Returns the special token's name that begins a text, with any blank space before it."""
        name = self._tokenizer.special_names.match(text, len(text) - len(text.lstrip()))
        return text[: name.end()] if name else ""

    def adapt(self, messages: Sequence[Message]) -> list[Message]:
        """Gives contents and calls in the forms that the template takes."""
        return [
            self._adapt_content(self._calls[0].adapt(each) if "tool_calls" in each else each)
            for each in messages
        ]

    def _adapt_content(self, message: Message) -> Message:
        if isinstance(message.get("content"), str):
            return _in_parts(message) if self._takes_parts and not self._takes_text else message
        if text_parts(message) is not None and not self._takes_parts:
            return message | {"content": content_as_text(message)}
        return message

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], prompting: bool = False
    ) -> Rendering:
        variables = {**self._variables, **variables, "add_generation_prompt": prompting}
        rendering = self.template.render(messages, variables)
        if prompting or (rendering.turns and not _has_stray_answer(messages, rendering)):
            return rendering
        # No loop over the messages writes them all, so see how the text grows with each.
        turns, before = {}, ""
        for number in range(len(messages)):
            text = self.template.render(messages[: number + 1], variables).text
            if not text.startswith(before):
                raise TemplateFailure(
                    "its turns cannot be told apart, as later ones change the earlier"
                )
            if text != before:
                turns[number] = len(before), len(text)
            before = text
        return Rendering(rendering.text, turns, rendering.generated)

    def render_open(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Returns the text up to the end of the last turn's content, for the model to go on."""
        *earlier, last = messages
        (probe,) = self.adapt([last | {"content": f"{content_as_text(last)}{_ANSWER} "}])
        text, found, rest = self.render([*earlier, probe], variables).text.rpartition(_ANSWER)
        if not found:
            raise TemplateFailure("it leaves out the last turn's text")
        return text if rest.startswith(" ") else text.rstrip()  # the template trims its contents

    def find_scored(
        self,
        messages: list[Message],
        variables: Mapping[str, Any],
        whole: Rendering,
        chosen: list[int],
    ) -> list[Span]:
        """Returns the spans to score for the `chosen` messages."""
        marked = self._find_marked(messages, whole, chosen)
        spans = [] if marked is None else marked
        for number in chosen:
            is_answer = messages[number]["role"] == "assistant"
            if number in whole.turns and (marked is None or not is_answer):
                find = self._find_answer if is_answer else self._find_content
                spans += find(messages, variables, whole, number)
        return spans

    def _find_marked(
        self, messages: list[Message], whole: Rendering, chosen: list[int]
    ) -> list[Span] | None:
        """Returns what the template itself marks, in the turns of the chosen messages.

        Markers round the content alone would never teach an answer to end, so its end is added.
        """
        if whole.generated is None:
            return None
        spans = []
        for start, stop in whole.generated:
            begun = [number for number, turn in whole.turns.items() if turn[0] <= start]
            if max(begun, default=None) in chosen:
                turn_stop = whole.turns[max(begun)][1]
                lacks_end = self._unmarked_end == whole.text[stop:turn_stop].strip() != ""
                spans.append((start, turn_stop if lacks_end else stop))
        return spans

    def _find_answer(
        self, messages: list[Message], variables: Mapping[str, Any], whole: Rendering, number: int
    ) -> list[Span]:
        (start, stop), turn = whole.turns[number], whole.turn(number)
        if not number:  # a template may write its own system turn within the first
            preamble = max(turn.find(self._header), 0)
            start, turn = start + preamble, turn[preamble:]
        header, is_varied = _header_length(self._header, turn), _is_varied(self._header, turn)
        if is_varied or (self._header and not header):  # as when numbered, or after a tool's result
            prompt = self.render(messages[:number], variables, True)
            expected = prompt.text[prompt.end_of_turns() :]
            header = _header_length(expected, turn)
            is_lacking = not header and (is_varied or _header_length(self._header, expected))
            if is_lacking or _is_varied(expected, turn):
                raise _not_found(number, f"it lacks the header {expected or self._header!r}")
        spans = self._without_tool_results(messages, variables, whole, number)
        spans[0] = start + header, spans[0][1]
        rest, is_last = whole.text[stop:], stop == whole.end_of_turns()
        is_ended = self.ends_answers if is_last else self._ends_earlier_answers
        if is_last and rest.strip() == self._variables.get("eos_token"):
            spans.append((stop, len(whole.text)))
        elif not is_ended and (end := self._first_token(rest)):
            spans.append((stop, stop + len(end)))  # the next turn's first token ends this one
        return spans

    def _without_tool_results(
        self, messages: list[Message], variables: Mapping[str, Any], whole: Rendering, number: int
    ) -> list[Span]:
        """Leaves out the results of tools, which some templates write within the caller's turn."""
        (start, stop), turn = whole.turns[number], whole.turn(number)
        following = min((n for n in whole.turns if n > number), default=len(messages))
        if following == number + 1 and "tool_responses" not in messages[number]:
            return [(start, stop)]
        caller = {key: value for key, value in messages[number].items() if key != "tool_responses"}
        later = [m for m in messages[number + 1 : following] if m["role"] == "assistant"]
        others = [*messages[:number], caller, *later, *messages[following:]]
        alone = self.render(others, variables).turn(number)
        if alone.startswith(turn):
            return [(start, stop)]
        shared = _shared_length(alone, turn)
        content = str(content_as_text(caller) or "").strip()
        resumes = turn.rfind(content, shared) if content else -1
        return [(start, start + shared)] + ([(start + resumes, stop)] if resumes >= 0 else [])

    def _find_content(
        self, messages: list[Message], variables: Mapping[str, Any], whole: Rendering, number: int
    ) -> list[Span]:
        """Finds a turn that is no answer. Its header is all that comes before its content."""
        (probe,) = self.adapt([messages[number] | {"content": _ANSWER}])
        changed = self.render([*messages[:number], probe, *messages[number + 1 :]], variables)
        header, found, _ = changed.turn(number).partition(_ANSWER)
        if not found or not whole.turn(number).startswith(header):
            raise _not_found(number, "its content is not where the template puts others")
        start, stop = whole.turns[number]
        return [(start + len(header), stop)]


def _shows(turn: str, value: object) -> bool:
    """Whether a rendered turn has a text, which the template may have trimmed or made JSON."""
    if not isinstance(value, str):
        return True
    end = value.strip()[-_ENOUGH:]
    return end in turn or any(json.dumps(end, ensure_ascii=a)[1:-1] in turn for a in (False, True))


def _not_found(number: int, cause: str) -> BadRecord:
    return BadRecord(
        f"the scored part of turn {number + 1} cannot be found: {cause}. Give a "
        f"{spell('template')} that marks it with {{% generation %}} and {{% endgeneration %}}."
    )


def _make_turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _has_stray_answer(messages: Sequence[Message], rendering: Rendering) -> bool:
    """Whether an answer is written between the turns that were seen, as a copy of it would be."""
    turns = rendering.turns
    for number, message in enumerate(messages):
        if message["role"] == "assistant" and number not in turns:
            start = max((turns[n][1] for n in turns if n < number), default=0)
            stop = min((turns[n][0] for n in turns if n > number), default=None)
            between = rendering.text[start:stop]
            answer = str(content_as_text(message) or "").rpartition("</think>")[2]
            if between.strip() and _shows(between, answer):
                return True
    return False


def _is_varied(header: str, turn: str) -> bool:
    """Whether the turn departs from a header midway, as with a number or a speaker's name."""
    shared = _header_length(header, turn)
    word = _FIRST_WORD.match(header.partition("<think>")[0], shared)
    return word is not None and turn.startswith(word[0], shared)


def _header_length(header: str, turn: str) -> int:
    """Returns how much of a header begins the turn.

    A block of reasoning is the answer's, unless the prompt both opens and closes it.
    """
    if not (turn.startswith(header) and "</think>" in header):
        header = header.partition("<think>")[0]
    return _shared_length(header, turn)


def _shared_length(start: str, turn: str) -> int:
    """Returns how much of `start` begins the turn, in whole tags and lines."""
    if turn.startswith(start):
        return len(start)
    cuts = [found.start() for found in _BETWEEN_TAGS.finditer(start)]
    return max((cut for cut in cuts if turn.startswith(start[:cut])), default=0)


def check_variables(
    renderer: Renderer, variables: Mapping[str, Any], text: str, named: Container[str]
) -> None:
    """Raises if the template leaves out the tools or the documents.

    One that never reads them is fine if the turns spell them out, as Hermes's do.
    """
    for name in ("tools", "documents"):
        if not variables.get(name) or name in named:
            continue
        items = list(map(_unwrap_function, variables[name]))
        if name in renderer.template.names:
            marks = [item.get("name" if name == "tools" else "text") for item in items]
        else:  # a name alone may be that of a call
            marks = [max(map(str, leaves(item)), key=len, default="") for item in items]
        if not all(_shows(text, mark) for mark in marks):
            raise _left_out(f"the {name}", name)


def check_turns(
    renderer: Renderer,
    messages: Sequence[Message],
    variables: Mapping[str, Any],
    whole: Rendering,
    ignored: Container[str],
    prompting: bool,
) -> int:
    """Raises if the template leaves out a turn's text, a call, or the reasoning of every turn.

    A template may trim a text, write it as JSON or take a marker out of it. So a text that cannot
    be found counts as lost only if the output stays the same when that text is changed.

    Returns:
        How many turns lack their reasoning, as earlier turns do at inference too.
    """

    def is_lost(number: int) -> bool:
        content: object = messages[number]["content"]
        if isinstance(content, str) or text_parts(messages[number]):
            content = f"1729{content}1729" if isinstance(content, str) else [_OTHER_PART]
        else:
            content = _OTHER_PART if isinstance(content, dict) else [1729]
        changed = list(messages)
        changed[number] = messages[number] | {"content": content}
        try:
            return renderer.render(changed, variables, prompting).text == whole.text
        except TemplateFailure:
            return False

    without_reasoning = 0
    for number, message in enumerate(messages):
        turn = whole.turn(number) or whole.text  # a system turn may be folded into another
        role, content, inline = message["role"], message.get("content"), ""
        if isinstance(content, str):
            inline, _, content = content.rpartition("</think>")
            is_shown = _shows(turn, content)
        elif (parts := text_parts(message)) is not None:
            is_shown = all(_shows(turn, part) for part in parts)
        else:  # a tool's data
            is_shown = _shows(turn, max(map(str, leaves(content)), key=len, default=""))
        if not is_shown and role not in ignored and is_lost(number):
            raise _left_out(f"the text of turn {number + 1}, whose role is {role!r}", role)
        if "tool_calls" in message or "function_call" in message:
            _check_calls(renderer, message, turn)
        for text, is_inline in [(inline, True), (message.get("reasoning_content"), False)]:
            if text and not _shows(turn, str(text).replace("<think>", "")):
                without_reasoning += 1
                is_settled = role != "assistant" or any(name in ignored for name in REASONING)
                if not is_settled and not renderer.writes_reasoning(is_inline):
                    raise _left_out("the reasoning of every turn", "reasoning")
    return without_reasoning


def _check_calls(renderer: Renderer, message: Message, turn: str) -> None:
    calls = message.get("tool_calls") or [message["function_call"]]
    most = renderer.most_calls if "tool_calls" in message else None
    is_named = all(_shows(turn, _unwrap_function(call).get("name")) for call in calls)
    if not is_named or (most is not None and len(calls) > most):
        which = "a tool call or its arguments"
        if most == 1 < len(calls):
            which = "all but one of a turn's tool calls"
        raise Unhonoured(
            f"the chat template leaves out {which}, so the model would not learn to make it. Give "
            f"a {spell('template')} that writes every call."
        )


def _left_out(what: str, name: str) -> Unhonoured:
    return Unhonoured(
        f"the chat template leaves out {what}. Give a {spell('template')} that writes that. To do "
        f"without, {how_to_ignore(name)}."
    )


def _unwrap_function(tool: object) -> dict[str, Any]:
    if not isinstance(tool, dict):
        return {"text": tool}
    return _unwrap_function(tool["function"]) if tool.get("function") else tool
