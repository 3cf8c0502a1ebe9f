"""Long lists: decoded one object at a time, with the next page asked for ahead."""

import json
import threading

import pytest

from gpuwarden.objects.kinds import NODES
from gpuwarden.objects.lean_kinds import LEAN_DECODERS
from kubeio.errors import ApiError
from kubeio.paging import walk

decode = LEAN_DECODERS[NODES]


def test_a_node_loses_its_images():
    node = {"metadata": {"name": "a"}, "status": {"images": [{}], "capacity": {"cpu": "1"}}}
    page = decode(json.dumps({"metadata": {"continue": "x"}, "items": [node]}).encode())
    assert (page["metadata"], len(page["items"]), list(page["items"])) == (
        {"continue": "x"},
        1,
        [{"metadata": {"name": "a"}, "status": {"capacity": {"cpu": "1"}}}],
    )


@pytest.mark.parametrize("odd", ['"status": 1', r'"spec": "\ud800"', '"spec": ' + "[" * 5000 + "]" * 5000])
def test_an_odd_object_costs_neither_itself_nor_the_list(odd):
    text = f'{{"items": [{{"metadata": {{"name": "a"}}, {odd}}}, {{"metadata": {{"name": "b"}}}}]}}'
    assert [each["metadata"]["name"] for each in decode(text.encode())["items"]] == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "page"), [(b"<html>", None), (b"{}", {}), (b'{"items": null}', {"items": None})]
)
def test_what_is_no_list_stays_recognisable(text, page):
    assert decode(text) == page


def test_the_third_page_is_asked_for_before_the_second_has_come_and_its_expiry_is_survived():
    tokens, has_asked = [], threading.Event()

    def body(token):
        yield b'{"metadata":{"continue":"%s"},' % {"": b"b", "b": b"c"}.get(token, b"")
        assert token != "b" or has_asked.wait(60)
        yield b'"items":["%s"]}' % token.encode()

    def ask(paging):
        tokens.append(token := paging.get("continue", ""))
        if token == "c":
            has_asked.set()
            raise ApiError(410, "Expired", "expired", resume="d")
        return body(token)

    pages = walk(ask, json.loads, 1, snapshot=False, asks_ahead=True)
    assert (next(pages)["items"], tokens) == ([""], [""])
    assert ([page["items"] for page in pages], tokens) == ([["b"], ["d"]], ["", "b", "c", "d"])
