import io
import os
from types import SimpleNamespace

import pytest

from framebank.pipeline.remote import network
from framebank.pipeline.remote import web as client


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(network, "time", SimpleNamespace(sleep=(pauses := []).append))
    return pauses


@pytest.fixture
def data(web):
    (web.folder / "a").write_bytes(data := os.urandom(4 << 20))
    return data


def test_a_server_may_send_less_than_the_range(web, data, pauses):
    answer = web.answer

    def capped(request, sent):
        first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
        return answer(request._replace(headers={"range": f"bytes={first}-{min(last, first + 9999)}"}), sent)

    web.answer = capped
    assert client.read(f"{web.url}/a", 7, 200_000, client.look_up(f"{web.url}/a")) == data[7:200_000]
    assert not pauses


@pytest.mark.parametrize(("span", "size"), [("1-10", 10), ("0-19", 20), ("0-4", 10)])
def test_another_range_than_was_asked_for_or_announced_is_not_taken(web, data, pauses, span, size):
    found = client.look_up(f"{web.url}/a")
    web.fail((206, {"etag": found.version, "content-range": f"bytes {span}/{len(data)}"}, bytes(size)), times=1)
    assert client.read(f"{web.url}/a", 0, 10, found) == data[:10]


@pytest.mark.parametrize("lacks", [set(), {"ranges"}])
def test_a_download_that_keeps_breaking_is_resumed_where_that_can_be(web, data, pauses, quick_retries, lacks):
    web.lacks = lacks
    found = client.look_up(f"{web.url}/a")
    web.reset()
    web.fail("short", times=2 if lacks else 5)
    client.download(f"{web.url}/a", copy := io.BytesIO(), found)
    assert copy.getvalue() == data
    assert lacks or web.bytes_sent < len(data) + 10  # the look-up may be counted late


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "25"}, 25),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:40 GMT", "date": "Wed, 21 Oct 2015 07:28:00 GMT"}, 40),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:40 GMT"}, 0),
        ({"retry-after": "soon"}, 0),
    ],
)
def test_retry_after_is_obeyed(web, data, pauses, headers, seconds):
    web.fail((429, headers, b""), times=1)
    assert client.look_up(f"{web.url}/a").size == len(data)
    assert pauses == [pytest.approx(seconds, abs=0.25)]


def test_retry_after_is_obeyed_for_two_minutes_in_all(web, pauses):
    web.fail((503, {"retry-after": "50"}, b""))
    with pytest.raises(OSError, match="503, after 2 retries"):
        client.look_up(f"{web.url}/a")
