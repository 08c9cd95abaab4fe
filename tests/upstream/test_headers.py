from email.utils import formatdate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from p2pimg.upstream.headers import (
    MAX_RETRY_AFTER,
    Challenge,
    parse_challenge,
    parse_content_range,
    parse_quota,
    parse_retry_after,
)

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
pieces = st.sampled_from(
    [
        *'"\\=,; -/*:+.\t٣²',
        "Bearer ",
        "Basic ",
        "realm=",
        "bytes ",
        "Dec ",
        "GMT",
        "25 ",
        "10:00:00 ",
        "9" * 30,
    ]
)
noise = st.text() | st.lists(pieces | st.integers().map(str)).map("".join)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (
            ['Bearer realm="r",service="s",scope="a:b:pull,push"'],
            Challenge("bearer", "r", "s", "a:b:pull,push"),
        ),
        (
            ['BEARER Realm = https://a/t?x=1 , error="no, realm=\\"x\\""'],
            Challenge("bearer", "https://a/t?x=1"),
        ),
        (['Basic realm="b", Bearer realm="r"'], Challenge("bearer", "r")),
        (['Basic realm="b"', 'Bearer realm="r"'], Challenge("bearer", "r")),
        (['Bearer service="s", Basic realm="b"'], Challenge("basic")),
        (["Negotiate abc==", ""], None),
    ],
)
def test_challenges(values, expected):
    assert parse_challenge(values) == expected


@seeded
@given(st.lists(st.text(st.characters(exclude_characters="\r\n"), min_size=1), min_size=3, max_size=3))
def test_any_quoted_challenge_reads_back(values):
    realm, service, scope = (value.replace("\\", "\\\\").replace('"', '\\"') for value in values)
    header = f'Bearer scope="{scope}", realm="{realm}",service="{service}"'
    assert parse_challenge([header]) == Challenge("bearer", *values)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        (" 6 ", 6),
        ("0.5", 0.5),
        ("9" * 400, MAX_RETRY_AFTER),
        (formatdate(1060, usegmt=True), 60),
        ("Thu Jan  1 00:17:40 1970", 60),
        (formatdate(5, usegmt=True), 0),
        *((text, None) for text in (None, "", "-1", "nan", "inf", "soon")),
    ],
)
def test_retry_after(text, seconds):
    assert parse_retry_after(text, now=1000) == seconds


def test_quotas():
    texts = ["100;w=21600", "0", "7, 100;w=60", "w=5", "-1", "1e9", None]
    assert [parse_quota(text) for text in texts] == [100, 0, 7, None, None, None, None]


def test_content_ranges():
    texts = ["bytes 0-9/10", "bytes */0", "bytes 5-9/*", "items 0-9/10"]
    assert [parse_content_range(text) for text in texts] == [(0, 10), (None, 0), (5, None), (None, None)]


@settings(seeded, max_examples=300)
@given(noise)
def test_noise_reads_as_nothing_or_as_something_sane(text):
    challenge = parse_challenge([text])
    assert challenge is None or challenge.scheme == "basic" or challenge.realm
    assert 0 <= (parse_retry_after(text, now=1e9) or 0) <= MAX_RETRY_AFTER
    assert all((number or 0) >= 0 for number in (parse_quota(text), *parse_content_range(text)))
