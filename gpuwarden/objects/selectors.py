"""Kubernetes' label selectors, for objects that no API server filters."""

import re
from collections.abc import Callable

from gpulabels.keys import Labels
from kubeio.objects import Json, dig, listed, mapping

_WORD = r"[\w./-]"
_TERM = re.compile(
    rf"\s*(?:(?P<absent>!)\s*(?P<lone>{_WORD}+)|(?P<key>{_WORD}+)(?:\s*(?P<sign>==?|!=)\s*(?P<value>{_WORD}*)"
    r"|\s+(?P<word>in|notin)\s*\((?P<values>[^()]*)\))?)\s*"
)
_COMMA_BETWEEN_TERMS = re.compile(r",(?![^()]*\))")


class SelectorError(ValueError):
    pass


def parse_selector(selector: str) -> Callable[[Labels], bool]:
    tests = [_test(term) for term in _COMMA_BETWEEN_TERMS.split(selector)] if selector.strip() else []
    return lambda labels: all(test(labels) for test in tests)


def _test(term: str) -> Callable[[Labels], bool]:
    if (match := _TERM.fullmatch(term)) is None:
        raise SelectorError(f'"{term}" is no label selector; expected KEY, !KEY, KEY=VALUE or KEY in (A,B)')
    key = match["key"] or match["lone"]
    operator = match["sign"] or match["word"]
    if operator is None:
        return lambda labels: (key in labels) != bool(match["absent"])
    values = {value.strip() for value in (match["value"] or match["values"] or "").split(",")}
    return lambda labels: (labels.get(key) in values) != (operator in ("!=", "notin"))


def has_labels(wanted: Labels, labels: Labels) -> bool:
    """As a `nodeSelector` selects."""
    return all(labels.get(key) == value for key, value in wanted.items())


def selects(selector: Json, labels: Labels) -> bool:
    """As a selector with `matchLabels` and `matchExpressions` does."""
    return has_labels(mapping(selector, "matchLabels"), labels) and all(
        _meets(each, labels) for each in listed(selector, "matchExpressions")
    )


def _meets(expression: object, labels: Labels) -> bool:
    operator, value = dig(expression, "operator"), labels.get(str(dig(expression, "key")))
    if operator in ("Gt", "Lt"):  # Only a node affinity has these. In doubt, it selects.
        return value is not None
    found = value in listed(expression, "values") if operator in ("In", "NotIn") else value is not None
    return found == (operator in ("In", "Exists"))
