"""Runs a chat template in Jinja's sandbox, as transformers does, and sees where each turn goes.

A template gives only one string, but a loss mask needs each turn's place in it. Nearly every
template writes one turn in each pass of a loop over the messages. So each outermost loop is made to
report its passes, and the length of the output at that moment tells where the turn begins.
"""

import dataclasses
import datetime
import functools
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox, utils

from jaxlm_data.text.chat.turns import Message
from jaxlm_data.text.encoder import Span
from jaxlm_data.text.inputs.base import LONGEST

_PASS, _GENERATED = "jaxlm_data_pass", "jaxlm_data_generated"


class TemplateFailure(Exception):
    """The template cannot be compiled, or it refuses a conversation."""


@dataclasses.dataclass(frozen=True)
class Rendering:
    text: str
    turns: dict[int, Span]  # by message, for those that wrote anything in a pass of their own
    generated: list[Span] | None  # what `{% generation %}` marks, or None if its place is unknown

    def turn(self, number: int) -> str:
        return self.text[slice(*self.turns.get(number, (0, 0)))]

    def end_of_turns(self) -> int:
        return max((stop for _, stop in self.turns.values()), default=0)


class Template:
    """A compiled template.

    Attributes:
        names: Every variable, attribute and string in it, among which are the keys that it reads.
        roles: The strings with which it compares a role.
    """

    def __init__(self, source: str, now: datetime.datetime) -> None:
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            raise_exception=_raise,
            strftime_now=lambda form: now.strftime(form),
            namespace=_Namespace,
            dict=_Dict(),
        )
        try:
            tree = environment.parse(source)
            self.names = _names(tree)
            tests = tree.find_all((nodes.Compare, nodes.Filter))
            self.roles = {s for test in tests if "role" in _names(test) for s in _strings(test)}
            _report_passes(tree)
            tree.set_environment(environment)
            self._template = environment.from_string(tree)
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            raise TemplateFailure(f"line {getattr(error, 'lineno', 1)}: {error}") from error

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> Rendering:
        numbers = {id(message): number for number, message in enumerate(messages)}
        passes: list[tuple[int | None, int]] = []
        marked: list[tuple[int, str]] = []
        chunks, size = [], 0

        def begin_pass(item: object) -> None:
            passes.append((numbers.get(id(item)), size))

        def generated(caller: Callable[[], str]) -> str:
            marked.append((size, caller()))
            return marked[-1][1]

        hooks = {"messages": list(messages), _PASS: begin_pass, _GENERATED: generated}
        try:
            for chunk in self._template.generate({**variables, **hooks}):
                chunks.append(chunk)
                size += len(chunk)
                if size > LONGEST:
                    raise TemplateFailure(f"it gives over {LONGEST} characters")
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateFailure(f"{error!s:.300}") from error
        text = "".join(chunks)
        turns = {
            number: (start, stop)
            for (number, start), (_, stop) in itertools.pairwise(passes)
            if number is not None and start < stop
        }
        is_placed = all(text.startswith(part, start) for start, part in marked)  # not in a macro
        spans = [(start, start + len(part)) for start, part in marked]
        return Rendering(text, turns, spans if spans and is_placed else None)


compile_template = functools.lru_cache(maxsize=8)(Template)


def _names(tree: nodes.Node) -> set[str]:
    names = {node.name for node in tree.find_all(nodes.Name)}
    names |= {node.attr for node in tree.find_all(nodes.Getattr)}
    return names | _strings(tree)


def _strings(tree: nodes.Node) -> set[str]:
    return {node.value for node in tree.find_all(nodes.Const) if type(node.value) is str}


def _report_passes(parent: nodes.Node) -> None:
    """Has each outermost loop report the start of each pass, and its own end.

    A recursive loop writes nothing until it ends, so its reports would mislead.
    """
    for _, children in parent.iter_fields():
        for child in list(children) if isinstance(children, list) else ():
            if isinstance(child, nodes.If | nodes.With | nodes.Scope):
                _report_passes(child)
            elif (
                isinstance(child, nodes.For)
                and isinstance(child.target, nodes.Name)
                and not child.recursive
            ):
                child.body.insert(0, _report(nodes.Name(child.target.name, "load"), child.lineno))
                after = next(i for i, each in enumerate(children, 1) if each is child)
                children.insert(after, _report(nodes.Const(None), child.lineno))


def _report(item: nodes.Expr, line: int) -> nodes.Node:
    return nodes.ExprStmt(_call(_PASS, item)).set_lineno(line)


def _call(name: str, *arguments: nodes.Expr) -> nodes.Call:
    return nodes.Call(nodes.Name(name, "load"), list(arguments), [], None, None)


class _Generation(ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(_call(_GENERATED), [], [], body).set_lineno(line)


class _Namespace(utils.Namespace):
    """Takes no name with a leading underscore, by which Python's own hooks could be set."""

    def __init__(self, /, *arguments: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*arguments, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: object) -> None:
        if str(name).startswith("_"):
            raise sandbox.SecurityError(f"a namespace may not have the name {name!r}")
        super().__setitem__(name, value)


class _Dict:
    """Makes dicts, without handing out the type and its methods that change one."""

    def __call__(self, /, *arguments: Any, **values: Any) -> dict[Any, Any]:
        return dict(*arguments, **values)

    def fromkeys(self, keys: Any, value: object = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
