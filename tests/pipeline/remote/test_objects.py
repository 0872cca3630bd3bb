import io
import os
import sys

import pytest

from framebank.pipeline.remote import objects
from framebank.pipeline.remote.network import ObjectChanged
from framebank.pipeline.remote.objects import BucketError
from tests.buckets import SECRET_KEY


def test_objects_are_written_listed_read_and_deleted(s3, tmp_path):
    url = f"{s3}/videos/a b%20+#?é[*].mp4"
    etag = objects.write(url, b"0123456789")
    for other in ("videos/deep/b", "videos2/c"):
        objects.write(f"{s3}/{other}", b"")
    assert objects.head(url)[:3] == (url, 10, etag)
    for prefix in (f"{s3}/videos", f"{s3}/videos/"):
        assert [info.url for info in objects.listing(prefix)] == [url, f"{s3}/videos/deep/b"]
        files, folders = objects.children(prefix)
        assert ([info[:3] for info in files], folders) == ([(url, 10, etag)], [f"{s3}/videos/deep"])
    assert [objects.read(url, *span) for span in [(), (7,), (2, 4), (8, 99)]] == [b"0123456789", b"789", b"23", b"89"]
    with pytest.raises(FileExistsError):
        objects.write(url, b"other", if_absent=True)
    objects.write(url, b"other")
    with pytest.raises(ObjectChanged):
        objects.download(url, tmp_path / "copy", etag)
    assert not (tmp_path / "copy").exists()
    objects.delete(url)
    for call in (objects.head, objects.read):
        with pytest.raises(FileNotFoundError):
            call(url)


def test_a_large_file_goes_up_in_parts(s3, tmp_path):
    (tmp_path / "large").write_bytes(data := os.urandom(9 << 20))
    assert objects.write(f"{s3}/large", tmp_path / "large").endswith('-2"')
    objects.download(f"{s3}/large", copy := io.BytesIO())
    assert copy.getvalue() == data


def test_a_missing_bucket_or_denied_access_is_one_line(s3, proxy):
    for call in (objects.head, objects.read, objects.children, lambda url: objects.write(url, b"")):
        with pytest.raises(BucketError, match=r"^s3://nowhere: there is no such bucket$"):
            call("s3://nowhere/a")
    proxy.fail(403)
    with pytest.raises(BucketError, match=r"^.*access is denied.*$"):
        list(objects.listing(s3))
    with pytest.raises(BucketError) as error:
        objects.head(f"s3://me:{SECRET_KEY}@bucket/a")
    assert SECRET_KEY not in str(error.value)


@pytest.mark.parametrize("fault", [503, 429, "reset", "stall", "short"])
def test_faults_are_retried(s3, proxy, quick_retries, fault):
    objects.write(f"{s3}/a", b"0123456789")
    proxy.fail(fault, times=1)
    objects.download(f"{s3}/a", copy := io.BytesIO())
    assert (copy.getvalue(), len(proxy.requests)) == (b"0123456789", 3)


def test_a_lasting_fault_is_an_os_error_and_a_lost_answer_is_no_conflict(s3, proxy, quick_retries):
    proxy.fail("lost", times=1)
    assert objects.write(f"{s3}/a", b"0123456789", if_absent=True)
    proxy.fail("short")
    with pytest.raises(OSError, match="after 2 retries") as error:
        objects.read(f"{s3}/a")
    assert type(error.value) is OSError


def test_a_listing_goes_on_after_a_broken_page(web, aws, quick_retries):
    (web.folder / "bucket").mkdir()
    for number in range(1500):
        (web.folder / f"bucket/{number:04}").touch()
    aws(web.url)
    web.fail("short", times=1, after=1)
    assert [info.url for info in objects.listing("s3://bucket")] == [f"s3://bucket/{n:04}" for n in range(1500)]
    assert len(web.requests) == 3


def test_a_profile_gives_the_keys_and_the_endpoint(s3, proxy, tmp_path, monkeypatch):
    keys = "aws_access_key_id = from-profile\naws_secret_access_key = x"
    (tmp_path / "config").write_text(f"[profile team]\nendpoint_url = {proxy.url}\n{keys}\n[profile empty]\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_PROFILE", "empty")
    with pytest.raises(BucketError, match="no AWS credentials were found"):
        objects.children(s3)
    monkeypatch.setenv("AWS_PROFILE", "team")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    # Checked before any request, which would otherwise leave this machine.
    assert objects.client_for(s3).config["endpoint"] == proxy.url
    assert objects.children(s3) == ([], [])
    assert "from-profile" in proxy.requests[0].headers["authorization"]


def test_a_missing_extra_and_a_fork_are_refused_clearly(s3, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "obstore.store", None)
        with pytest.raises(BucketError, match=r"framebank\[buckets\]"):
            objects.children(s3)
    objects.children(s3)
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: -1)
        with pytest.raises(BucketError, match="spawn"):
            objects.children(s3)


def test_a_bucket_in_another_region_is_followed(web, aws, quick_retries):
    (web.folder / "far").mkdir()
    (web.folder / "far/a").write_bytes(b"content")
    aws(web.url)
    answer = web.answer

    def in_ireland(request, sent):
        is_right = "/eu-west-1/" in request.headers["authorization"]
        status, headers, body = answer(request, sent) if is_right else (301, {}, b"")
        return status, headers | {"x-amz-bucket-region": "eu-west-1"}, body

    web.answer = in_ireland
    assert objects.read("s3://far/a") == b"content"
