"""CONTAINERBOOT_SERVE and the get-config format as serve configs."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from containerboot.base.errors import Refused
from containerboot.features.serve_rules.plan import as_config, lay_over, plan_rules
from containerboot.serve.entries import entries
from containerboot.serve.load import parse_serve
from containerboot.serve.mistakes import likely_mistakes
from containerboot.serve.model import ServeConfig
from containerboot.settings.serve_rules import parse_serve_rules
from containerboot.tailscale.tailnet import Dns, Node
from tests.support.strategies import damaged, words

NOTHING = ServeConfig({})
HOST = "me.x.ts.net"


def parsed(texts):
    return [word for word in parse_serve_rules(texts)[0] if word.kind != "udp"]


def config(text):
    return as_config(parsed(text.split())).for_domain(HOST)


variables = st.lists(words.map(str), max_size=5).map(parsed)


@given(variables)
def test_words_make_a_config_with_no_mistake_and_only_funnel_words_are_public(listed):
    made = as_config(listed)
    assert list(likely_mistakes(made)) == []
    assert sum(route.public for route in made.routes()) == sum(word.funnel for word in listed)
    assert len(list(made.routes())) == len(listed)


@given(st.lists(variables, min_size=1, max_size=3))
def test_whatever_was_set_before_goes_and_what_a_person_set_stays(history):
    by_hand = config("tcp:22=22 svc:mine=81 funnel:https:10000=82")
    stored, recorded = by_hand, []
    for listed in (*history, []):
        ours = as_config(listed).for_domain(HOST)
        stored, _ = lay_over(stored, recorded, ours)
        recorded = list(entries(ours))
        assert dict(entries(stored)) == dict([*entries(by_hand), *recorded])
    assert stored == by_hand


def test_a_persons_path_keeps_its_port_but_not_our_funnel():
    ours, stored = config("funnel=80"), config("funnel=80 funnel/mine=81")
    assert lay_over(stored, list(entries(ours)), NOTHING) == (config("/mine=81"), "")


def test_funnel_never_opens_a_persons_path_and_a_private_word_never_lands_on_an_open_port():
    merged, why = lay_over(config("/admin=81"), [], config("funnel=80"))
    assert (merged, "it would also open /admin" in why) == (config("/admin=81 80"), True)
    assert lay_over(config("funnel=80"), [], config("80"))[0] == config("80")


def test_with_https_off_the_rest_is_served_and_plain_http_is_named():
    plan = plan_rules(parsed(["funnel=8080", "tcp:22=22"]), Node("", f"{HOST}.", ()), Dns())
    assert plan.config == config("tcp:22=22")
    assert "write http:80=8080 to do without" in plan.declined


def declared(endpoints, **more):
    return {"version": "0.0.1", "services": {"svc:a": {"endpoints": endpoints, **more}}}


def test_what_set_config_gets_wrong_means_what_get_config_meant():
    tls = declared({"tcp:993": "tls-terminated-tcp://app:143"})
    assert parse_serve(json.dumps(tls).encode()) == as_config(parsed(["svc:a:tls:993=app:143"]))
    assert parse_serve(json.dumps(declared({"tcp:443": "http://app:80"})).encode()) == as_config(
        parsed(["svc:a=app:80"])
    )


@pytest.mark.parametrize(
    ("document", "said"),
    [
        (declared({"udp:53": "tcp://a:53"}), "is not a TCP port or range"),
        (declared({"tcp:80": "app:80"}), "needs a target with a port and one of the schemes"),
        (declared({"tcp:80-82": "tcp://a:80"}), "ranges of different lengths"),
        (declared({"tcp:80-82": "tcp://a:80-82", "tcp:81": "tcp://a:1"}), "two endpoints for port 81"),
        (declared({"tcp:1-65535": "tcp://a:1-65535"}), "limit of 10,000 ports"),
        (declared({"*": "TUN", "tcp:80": "tcp://a:80"}), "must be the only one"),
        (declared({"tcp:80": "tcp://a:80"}, advertized=False), "has 'advertized'"),
        (declared({"tcp:80": "tcp://a:80"}) | {"version": "2"}, 'only "0.0.1" is known'),
        ({"version": "0.0.1", "endpoints": {}}, "names no Service"),
    ],
)
def test_a_mistake_in_the_get_config_format_is_named(document, said):
    with pytest.raises(Refused, match=said):
        parse_serve(json.dumps(document).encode())


@given(damaged(declared({"tcp:80-81": "http://a:80-81", "tcp:5": "tls-terminated-tcp://b:5"}, advertised=False)))
def test_any_damage_to_it_is_read_or_refused(document):
    try:
        made = parse_serve(json.dumps(document).encode())
    except Refused as error:
        assert str(error)
    else:
        assert made is None or made.for_domain(HOST).unadvertised == made.unadvertised
