import io
import json
import os
import ssl
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from framebank.pipeline.remote import objects
from framebank.pipeline.remote.network import ObjectChanged
from framebank.pipeline.remote.objects import BucketError
from tests.buckets import SECRET_KEY, refusal, write_keys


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


def test_the_region_of_a_public_bucket_is_followed(web, aws, quick_retries, monkeypatch):
    (web.folder / "public").mkdir()
    (web.folder / "public/a").write_bytes(b"content")
    aws(web.url)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    web.fail((301, {}, b""), "GET", times=1)
    web.fail((200, {"x-amz-bucket-region": "eu-west-1"}, b""), "HEAD")
    assert objects.read("s3://public/a") == b"content"
    assert objects.client_for("s3://public").config["region"] == "eu-west-1"
    assert not any("authorization" in request.headers for request in web.requests)


def test_keys_that_are_renewed_in_their_file_are_read_again(s3, proxy, tmp_path, monkeypatch):
    objects.write(f"{s3}/a", b"content")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    write_keys(tmp_path / "credentials", "old")
    assert objects.read(f"{s3}/a") == b"content"
    proxy.valid_key = lambda: "newer"
    with pytest.raises(BucketError, match=r"access is denied \(400\)"):
        objects.head(f"{s3}/a")
    write_keys(tmp_path / "credentials", "newer")
    assert objects.read(f"{s3}/a") == b"content"


def test_keys_that_cannot_be_renewed_for_a_moment(s3, proxy, quick_retries, tmp_path, monkeypatch):
    """The credential process gives keys that are about to expire, so botocore runs it for each use."""
    objects.write(f"{s3}/a", b"content")
    keys = {
        "Version": 1,
        "AccessKeyId": "a",
        "SecretAccessKey": "b",
        "Expiration": f"{datetime.now(UTC) + timedelta(minutes=5)}",
    }
    (tmp_path / "keys").write_text(json.dumps(keys))
    (tmp_path / "process").write_text(f"cd {tmp_path}; echo >> calls; [ $(wc -l < calls) != 3 ] && cat keys")
    (tmp_path / "config").write_text(f"[default]\ncredential_process = sh {tmp_path}/process\n")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert objects.read(f"{s3}/a") == b"content"
    assert len((tmp_path / "calls").read_text()) > 3


@pytest.mark.parametrize("fault", [503, 429, "reset"])
def test_a_failed_request_for_a_token_is_retried(web, quick_retries, monkeypatch, fault):
    for name in [name for name in os.environ if name.startswith("AZURE_")]:
        monkeypatch.delenv(name)
    settings = {"STORAGE_ACCOUNT_NAME": "me", "CLIENT_ID": "me", "CLIENT_SECRET": SECRET_KEY, "TENANT_ID": "us"}
    for name, value in (settings | {"AUTHORITY_HOST": web.url, "STORAGE_ENDPOINT": web.url}).items():
        monkeypatch.setenv(f"AZURE_{name}", value)
    container = f"container-{fault}"
    (web.folder / container).mkdir()
    (web.folder / container / "a").write_bytes(b"content")
    web.fail(fault, "POST", after=1, times=1)
    web.fail((200, {}, b'{"access_token": "token", "expires_in": 0}'), "POST")
    assert [objects.read(f"az://{container}/a") for _ in range(2)] == [b"content"] * 2
    assert [request.method for request in web.requests] == ["POST", "GET", "POST", "POST", "GET"]


def test_googles_file_is_read_again_and_federated_credentials_are_named(tmp_path, monkeypatch):
    """Making a client sends no request."""
    user = {"type": "authorized_user", "client_id": "a", "client_secret": "b", "refresh_token": "c"}
    (tmp_path / "google.json").write_text(json.dumps(user))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "google.json"))
    assert objects.client_for("gs://federated") is objects.client_for("gs://federated")
    (tmp_path / "google.json").write_text('{"type": "external_account"}')
    with pytest.raises(BucketError, match="the type external_account cannot be used"):
        objects.client_for("gs://federated")


def test_a_conflict_is_not_an_object_that_exists(s3, proxy, quick_retries):
    proxy.fail(refusal(409, "ConditionalRequestConflict"), times=1)
    objects.write(f"{s3}/a", b"content", if_absent=True)
    assert objects.read(f"{s3}/a") == b"content"
    proxy.fail(refusal(409, "Unheard"))
    with pytest.raises(OSError, match="the server answered 409 Unheard"):
        objects.read(f"{s3}/a")


@pytest.mark.parametrize("answer", [refusal(403, "InvalidObjectState"), refusal(409, "BlobArchived")])
def test_an_archived_object_says_so_and_is_no_denial(s3, proxy, answer):
    proxy.fail(answer)
    with pytest.raises(OSError, match="archived; restore it") as error:
        objects.read(f"{s3}/a")
    assert type(error.value) is OSError


def test_a_server_that_is_silent_is_given_up_sooner(s3, proxy, monkeypatch):
    monkeypatch.setenv("FRAMEBANK_NETWORK_TIMEOUT", "0.1")
    proxy.fail("stall")
    for call in (objects.read, lambda url: objects.write(url, b"small")):
        with pytest.raises(OSError, match="does not answer in time, after 2 retries"):
            call(f"{s3}/a")


def test_a_download_that_keeps_breaking_is_resumed(web, aws, quick_retries):
    (web.folder / "bucket").mkdir()
    (web.folder / "bucket/a").write_bytes(data := os.urandom(16 << 20))
    aws(web.url)
    web.fail("short", times=4)
    objects.download("s3://bucket/a", copy := io.BytesIO())
    assert copy.getvalue() == data
    assert web.bytes_sent < 1.2 * len(data)


def test_a_download_does_not_join_two_versions(web, aws, quick_retries):
    (web.folder / "bucket").mkdir()
    (web.folder / "bucket/a").write_bytes(os.urandom(4 << 20))
    aws(web.url)
    web.fail("short", times=1)
    data = os.urandom(3 << 20)
    web.allows = lambda request: "range" not in request.headers or (web.folder / "bucket/a").write_bytes(data)
    with pytest.raises(ObjectChanged):
        objects.download("s3://bucket/a", io.BytesIO())


@pytest.mark.parametrize(
    ("name", "mistyped"),
    [
        *(("AWS_ENDPOINT_URL", url) for url in ("127.0.0.1:9", "http:/127.0.0.1:9", "http://127.0.0.1:99999")),
        *(("AWS_ENDPOINT_URL", url) for url in ("http://127.0.0.1:9 ", '"http://127.0.0.1:9"')),
        ("AWS_ACCESS_KEY_ID", "key\r"),
        ("AWS_REGION", "us-east-1\r"),
    ],
)
def test_a_mistyped_setting_is_named(s3, monkeypatch, name, mistyped):
    monkeypatch.setenv(name, mistyped)
    with pytest.raises(BucketError, match=f"^{name} "):
        objects.read(f"{s3}/a")


def test_a_private_authority_is_trusted_by_aws_ca_bundle(web, aws, tmp_path, monkeypatch):
    (web.folder / "private").mkdir()
    (web.folder / "private/a").write_bytes(b"content")
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run(f"{make} {extensions}".split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    web.socket = context.wrap_socket(web.socket, server_side=True)
    aws(web.url.replace("http", "https"))
    with pytest.raises(BucketError, match="certificate is not trusted; see AWS_CA_BUNDLE"):
        objects.read("s3://private/a")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "cert"))
    assert objects.read("s3://private/a") == b"content"


def test_the_documented_variables_reach_the_server(s3, proxy, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_PAYER", "true")
    monkeypatch.setenv("AWS_SERVER_SIDE_ENCRYPTION", "AES256")
    monkeypatch.setenv("AWS_CHECKSUM_ALGORITHM", "sha256")
    objects.write(f"{s3}/a", b"content")
    sent = {"x-amz-request-payer", "x-amz-server-side-encryption", "x-amz-checksum-sha256"}
    assert sent <= proxy.requests[-1].headers.keys()
