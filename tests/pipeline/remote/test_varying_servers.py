import base64
import email.utils
import io
import itertools
import json
import os
import time
from types import SimpleNamespace

import pytest

import framebank
from framebank.pipeline.remote import network
from framebank.pipeline.remote import web as client
from framebank.pipeline.sources.finding.looking_up import looked_up
from framebank.pipeline.sources.kinds import source_at
from tests.videos import numbers_in, write_video

pytestmark = pytest.mark.usefixtures("here", "in_process", "quick_retries")

HEADERS = {
    "mirrors": lambda turn: {"etag": f'"node{turn % 2}"', "last-modified": "Tue, 05 Mar 2024 12:00:00 GMT"},
    "a new ETag": lambda turn: {"etag": f'"{turn}"'},
    "a new date": lambda turn: {"last-modified": email.utils.formatdate(turn, usegmt=True)},
    "dated now": lambda turn: {"last-modified": email.utils.formatdate(usegmt=True)},
}


def vary(web, kind):
    answer, turns, web.lacks = web.answer, itertools.count(), {"etag", "last-modified"}

    def varied(request, sent):
        status, headers, body = answer(request, sent)
        return status, headers | HEADERS[kind](next(turns)), body

    web.answer = varied


def extract(*sources):
    return framebank.extract(sources, "store", model="number", device="cpu")


def numbers():
    feature = framebank.open("store").feature()
    return {video: numbers_in(feature[video].features) for video in feature}


def write_padded(path, first, size):
    """Write 3 s of video, and fill the file up to a size with a box that players skip."""
    data = write_video(path, 30, first=first).read_bytes()
    path.write_bytes(data + (size - len(data)).to_bytes(4) + b"free" + bytes(size - len(data) - 8))


@pytest.mark.parametrize("size", [200_000, 3 << 20])
@pytest.mark.parametrize("kind", HEADERS)
def test_a_version_that_varies_costs_no_extraction_and_hides_no_change(here, web, kind, size):
    vary(web, kind)
    write_padded(web.folder / "a.mp4", 0, size)
    (here / "list.csv").write_text(f"id,path,start,end\nall,{web.url}/a.mp4,,\npart,{web.url}/a.mp4,1,2\n")
    assert not extract("list.csv").failures
    assert numbers() == {"all": [5, 15, 25], "part": [15]}
    web.answer(SimpleNamespace(method="GET", path="/a.mp4", headers={}), b"")  # the next run meets another mirror
    assert extract("list.csv").unchanged == 2
    if kind != "mirrors":  # these keep their ETags, so nothing could tell
        write_padded(web.folder / "a.mp4", 100, size)
        extract("list.csv")
        assert numbers() == {"all": [105, 115, 125], "part": [115]}


def test_ranges_come_from_the_mirror_that_was_found(web):
    (web.folder / "a").write_bytes(data := os.urandom(100_000))
    vary(web, "mirrors")
    found = client.look_up(f"{web.url}/a")
    assert [client.read(f"{web.url}/a", at, at + 9, found) for at in (5, 50)] == [data[5:14], data[50:59]]


def test_two_versions_of_one_size_are_never_joined(web):
    (web.folder / "a").write_bytes(os.urandom(4 << 20))
    found, answer, new = client.look_up(f"{web.url}/a"), web.answer, os.urandom(4 << 20)

    def replaced_after_answering(request, sent):
        web.answer, result = answer, answer(request, sent)
        (web.folder / "a").write_bytes(new)
        os.utime(web.folder / "a", (9, 9))
        return result

    web.answer = replaced_after_answering
    web.fail("short", times=1)
    client.download(f"{web.url}/a", copy := io.BytesIO(), found)
    assert copy.getvalue() == new
    with pytest.raises(OSError, match="changed"):
        client.read(f"{web.url}/a", 10, 20, found)


def test_a_steady_host_soon_gets_one_request_for_each_look_up(web):
    (web.folder / "a").write_bytes(bytes(2 << 20))
    for _ in range(5):
        web.reset()
        assert client.look_up(f"{web.url}/a").has_ranges
    assert len(web.requests) == 1


def test_two_signatures_for_one_file_are_no_clash_though_its_etag_varies(web):
    (web.folder / "a.mp4").write_bytes(b"same")
    vary(web, "a new ETag")
    assert len(list(looked_up(source_at(f"{web.url}/a.mp4?sig={number}") for number in (1, 2)))) == 2


def test_a_rate_limit_is_waited_out_beyond_the_retries_but_not_for_ever(web, monkeypatch):
    monkeypatch.setattr(network, "time", SimpleNamespace(sleep=(pauses := []).append))
    (web.folder / "a").write_bytes(b"x")
    web.fail((429, {"retry-after": "1"}, b""), times=20)
    assert client.look_up(f"{web.url}/a").size == 1
    assert len(pauses) == 20 and all(1 <= pause <= 2 for pause in pauses)
    web.fail((429, {"retry-after": "3600"}, b""))
    with pytest.raises(OSError, match="asks to wait 3,600 s, and the limit is 120 s"):
        client.look_up(f"{web.url}/a")
    assert len(pauses) == 20


def signed_queries(expiry):
    """The fields with which each service signs a URL that ends at a Unix time."""
    signed = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(expiry - 3600))
    end = time.strftime("%Y-%m-%dT%H%%3A%M%%3A%SZ", time.gmtime(expiry))
    policy = json.dumps({"Statement": [{"Condition": {"DateLessThan": {"AWS:EpochTime": expiry}}}]})
    policy = base64.b64encode(policy.encode(), b"-~").decode().replace("=", "_")
    return {
        "S3 v2": f"AWSAccessKeyId=k&Expires={expiry}&Signature=hush",
        "S3 v4": f"X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Date={signed}&X-Amz-Expires=3600&X-Amz-Signature=hush",
        "GCS v2": f"GoogleAccessId=k&Expires={expiry}&Signature=hush",
        "GCS v4": f"X-Goog-Date={signed}&X-Goog-Expires=3600&X-Goog-Signature=hush",
        "Azure": f"sv=2022-11-02&sp=r&se={end}&sr=b&sig=hush",
        "CloudFront": f"Expires={expiry}&Signature=hush&Key-Pair-Id=k",
        "CloudFront policy": f"Policy={policy}&Signature=hush&Key-Pair-Id=k",
    }


def test_an_expired_signature_says_so_and_a_new_manifest_mends_it(here, web):
    def run(expiry, count=None):
        queries = list(signed_queries(expiry).values())[:count]
        (here / "list.txt").write_text("\n".join(f"{web.url}/{n}.mp4?{query}" for n, query in enumerate(queries)))
        return extract("list.txt")

    for number in range(7):
        write_video(web.folder / f"{number}.mp4", 10, first=10 * number)
    run(4_000_000_000, count=3)
    web.fail(400, "X-Goog")
    web.fail(403)
    errors = [failure["error"] for failure in run(1_709_640_000).failures]
    assert len(errors) == 7 and len(set(errors)) == 1
    assert "expired at 2024-03-05 12:00:00 UTC" in errors[0] and "new manifest" in errors[0] and "relocate" in errors[0]
    web.reset()
    report = run(4_100_000_000)
    assert (report.unchanged, report.rows, report.failed) == (3, 4, 0)
    assert numbers() == {str(number): [10 * number + 5] for number in range(7)}
    assert not framebank.info("store")["failed"]


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        *((query, "its signature is wrong") for query in signed_queries(4_000_000_000).values()),
        *((query, "its signature is wrong") for query in ("Policy=e30_", "Expires=9" + "9" * 30, "sig=x&se=soon")),
        ("", "If it needs a signature"),
    ],
)
def test_another_denial_is_not_called_an_expiry(web, query, cause):
    web.fail(403)
    with pytest.raises(PermissionError, match=cause) as error:
        client.look_up(f"{web.url}/a.mp4?{query}")
    assert "hush" not in str(error.value)


def test_a_large_file_is_looked_up_on_a_server_that_turns_every_other_request_away(web, monkeypatch):
    monkeypatch.setattr(network, "time", SimpleNamespace(sleep=lambda seconds: None))
    (web.folder / "a").write_bytes(bytes(2 << 20))
    answer, is_limited = web.answer, itertools.cycle([False, True])
    web.answer = lambda *request: (429, {"retry-after": "1"}, b"") if next(is_limited) else answer(*request)
    assert client.look_up(f"{web.url}/a").has_ranges


def test_a_jobs_only_url_is_not_waited_for_if_it_fails_while_it_is_looked_up(web, monkeypatch):
    monkeypatch.setattr(network, "time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setenv("FRAMEBANK_OUTAGE_SECONDS", "1")
    (web.folder / "a.mp4").write_bytes(bytes(2 << 20))
    web.fail(500, after=3)
    assert "answered 500" in extract(f"{web.url}/a.mp4").failures[0]["error"]
