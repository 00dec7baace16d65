"""Checks that each guardrail's fields suit its type and its agent, and finds the custom ones."""

from collections.abc import Iterator
from typing import get_args

from keylane.project import signatures
from keylane.project.code import ProjectCode
from keylane.project.documents import YamlNode
from keylane.project.fields.guardrails import COMMON_FIELDS, TYPES, Direction, Guardrails, Rule
from keylane.project.problems import LoadError, Problem, suggestion
from keylane.project.tools import Function

_COUNTERPARTS = {"pii": "pii_leakage", "pii_leakage": "pii"}


def link_guardrails(
    guardrails: Guardrails | None,
    model: str | None,
    node: YamlNode,
    code: ProjectCode,
    problems: list[Problem],
) -> dict[str, Function]:
    """Returns the custom ones' functions, by name. `model` is the agent's own."""
    functions = {}
    for direction in get_args(Direction) if guardrails else ():
        names = set()
        for index, rule in enumerate(getattr(guardrails, direction)):
            path = "guardrails", direction, index
            faults = list(_faults(rule, direction, bool(model)))
            if rule.name and rule.name in names:
                faults.append(("name", f"another rule is named {rule.name!r}"))
            names.add(rule.name)
            for field, cause in faults:
                place = node.at(*path, *field.split("."))
                problems.append(Problem(place, f"guardrails.{direction}: {cause}"))
            if rule.type == "custom" and rule.name:
                try:
                    functions[rule.name] = _check_function(code, rule.name)
                except LoadError as error:
                    defined = code.place_of(error.function) if error.function else None
                    problems.append(error.problem(defined or node.at(*path, "name")))
    return functions


def _faults(rule: Rule, direction: Direction, has_model: bool) -> Iterator[tuple[str, str]]:
    """Each with the field that it is about."""
    kind, config, terms = rule.type, rule.config, TYPES[rule.type]
    if terms.only not in (None, direction):
        instead = f"; use {_COUNTERPARTS[kind]} here" if kind in _COUNTERPARTS else ""
        yield "type", f"{kind} checks only {terms.only}{instead}"
    if rule.mode == "redact" and kind not in _COUNTERPARTS:
        yield "mode", f"{kind} can block or warn; only pii and pii_leakage redact"
    for field in sorted(config.model_fields_set - {*COMMON_FIELDS, *terms.fields}):
        takes = ", ".join([*terms.fields, "rejection_message", "fail_run"])
        yield f"config.{field}", f"{kind} has no {field!r}; its config takes {takes}"
    if kind == "regex" and not config.patterns:
        yield "config", "regex needs `config.patterns`"
    if kind == "topic_restriction" and not (config.allowed_topics or config.blocked_topics):
        yield "config", f"{kind} needs `config.allowed_topics` or `config.blocked_topics`"
    if kind == "custom" and not rule.name:
        yield "type", "custom needs `name`, that of its file in guardrails/"
    if rule.is_judge and not (has_model or config.model):
        yield "type", f"{kind} asks a model, and this agent has none; give it `config.model`"


def _check_function(code: ProjectCode, name: str) -> Function:
    if not code.files.get(f"guardrails.{name}"):
        files = (each.partition(".") for each in code.files)
        known = [module for folder, _, module in files if folder == "guardrails" and module]
        stem = name.removesuffix(".py")
        hint = f"; write {stem!r}" if stem in known else suggestion(name, known)
        raise LoadError(f"there is no guardrails/{name}.py{hint}")
    check = code.function("guardrails", f"{name}.check")
    return signatures.with_context(check, "a guardrail's `check`", "content")
