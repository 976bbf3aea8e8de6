"""JSON as people save it, through each of its parsers."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from containerboot.base import limits
from containerboot.base.documents import parse_document
from containerboot.base.errors import Refused, Transient
from containerboot.forward.services import parse_egress, parse_ingress
from containerboot.serve.load import parse_serve
from containerboot.tailscale.config_model import parse_daemon_config
from containerboot.tailscale.generations import Generation
from containerboot.tailscale.generations.news import parse_news
from containerboot.tailscale.tailnet import Tailnet, after_news
from tests.support.configs import egress_entry, ingress_entry, site
from tests.support.strategies import documents

SERVE = site("10.0.0.1") | {"Services": {"svc:a": site("10.0.0.2", "a.ts.net", 443)}}
INGRESS = ingress_entry(("100.100.0.1", "10.0.0.1"), ("fd7a::1", "fd00::1"))
EGRESS = egress_entry(10001, fqdn="db.ts.net")


def encoded(value):
    return json.dumps(value).encode()


@given(
    documents,
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", ' // a "b\n', " /* ,] */\n"]),
)
def test_encodings_comments_and_trailing_commas_change_nothing(value, encoding, line_end):
    lines = json.dumps({"url": "http://a/*b*/,]", "value": value}, indent=1, ensure_ascii=False).split("\n")
    with_commas = [line if line.endswith((",", "{", "[")) else f"{line}," for line in lines[:-1]]
    text = line_end.join([*with_commas, lines[-1], ""])
    assert parse_document(text.encode(encoding)) == {"url": "http://a/*b*/,]", "value": value}


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b'{\n "a": tru}', "line 2"),
        (b'/* \xc3\xa9\n*/ {"\xc3\xa9": x}', "line 2, column 10"),
        (b'{"a": 1', "line 1, column 8: it ends too early"),
        (b"[1/**/2]", "line 1, column 7"),
        (b"[,]", "line 1, column 2"),
        (b"{} /* open", "line 1"),
        (b'{\n"a": "\xe9"}', "line 2 is not UTF-8"),
        (b"[" * 65 + b"]" * 65, "deeper than 64"),
        (b"[" * 200_000, "deeper than 64"),
        (b"[" + b"{}," * 200_000 + b"{}]", "limit of 300,000 values"),
        (b'{"a": "\\\\", "b": 1,, }', "line 1, column 20"),
        (b"/*" * 500_000 + b"x", "not valid JSON"),
        (b'"\\' * 500_000, "not valid JSON"),
        (b"1" * 10_000, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_document_says_where(raw, cause):
    with pytest.raises(Refused, match=cause):
        parse_document(raw)


@given(st.lists(st.text('\\"/*,]\n\u00e9', max_size=8), max_size=4), st.text('\\"/,] ', max_size=5))
def test_nothing_inside_a_string_or_a_comment_is_taken_for_syntax(strings, remark):
    items = "".join(f"{json.dumps(each)}/*{remark}*/,//{remark}\n" for each in strings)
    assert parse_document(f"[{items}]".encode()) == strings


def test_commas_in_text_do_not_count_as_values():
    text = ",[{" * limits.FILE_VALUES
    assert parse_document(encoded([text])) == [text]


@pytest.mark.parametrize(
    ("start", "piece", "end"),
    [(b'["', b'\\n\\"', b'",]'), (b"[", b"{},", b"]"), (b"[", b"// %s\n" % (b"x" * 40), b"]"), (b"[/*", b"*", b"*/]")],
    ids=["escapes", "tiny objects", "comments", "one comment"],
)
def test_a_file_of_the_largest_size_takes_bounded_memory(start, piece, end):
    raw = start + piece * (limits.FILE_BYTES // len(piece) - 8) + end
    tracemalloc.start()
    try:
        assert isinstance(parse_document(raw), list)
    except Refused as error:
        assert piece == b"{},", error
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 64 * limits.MIB


def test_keys_in_another_case_mean_the_same_and_two_spellings_at_once_are_refused():
    assert parse_ingress(encoded({"a": INGRESS}).lower()).good == parse_ingress(encoded({"a": INGRESS})).good
    assert parse_serve(encoded(SERVE).lower()) == parse_serve(
        encoded(SERVE).replace(b"TS_CERT_DOMAIN", b"ts_cert_domain")
    )
    assert parse_daemon_config(b'{"version": "alpha0", "authkey": "k"}', Generation(142)).auth_key == "k"
    with pytest.raises(Refused, match="twice"):
        parse_serve(b'{"TCP": {}, "tcp": {}}')


@given(st.binary(max_size=40) | documents.map(encoded))
def test_any_bytes_are_parsed_or_refused(raw):
    for parse in (parse_ingress, parse_egress, lambda raw: parse_daemon_config(raw, Generation(142))):
        try:
            assert parse(raw) is not None
        except Refused as error:
            assert str(error)
    try:
        assert isinstance(after_news(Tailnet(), parse_news(raw), keep_peers=True), Tailnet)
    except Transient as error:
        assert "cannot be read" in str(error)
