"""obstore's client for each bucket, with the provider's usual credentials. obstore is imported only here."""

import functools
import importlib
import json
import os
import re
import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from framebank.errors import FramebankError
from framebank.pipeline.remote.network import timeout_seconds
from framebank.pipeline.remote.urls import without_secrets

_ENDPOINT_SETTINGS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT")
_ENDPOINT = re.compile(
    r"https?://([\w.~%:+-]+@)?([\w.-]+|\[[\da-f:.]+\])(:(?P<port>\d+))?(/[\w.~%/:=+-]*)?", re.I | re.ASCII
)
_HEADER_SETTINGS = ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION")
# A change in one of these makes a new client.
_SETTINGS = (*_ENDPOINT_SETTINGS, *_HEADER_SETTINGS, "AWS_PROFILE", "AWS_SKIP_SIGNATURE", "AWS_CA_BUNDLE")
_CONFIG_FILE = "AWS_CONFIG_FILE", "~/.aws/config"
_CREDENTIALS_FILE = "AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"
_GOOGLE_FILE = "GOOGLE_APPLICATION_CREDENTIALS", "~/.config/gcloud/application_default_credentials.json"
_UNSUPPORTED_GOOGLE_TYPES = ("external_account", "external_account_authorized_user", "impersonated_service_account")
# botocore renews temporary keys at least ten minutes before they expire.
_KEYS_LAST = timedelta(minutes=9)
# An upload gives no sign of progress, so each of its requests has this many timeouts in all.
_TIMEOUTS_PER_UPLOAD = 15
_RETRIES_PER_PART = 2

_lock = threading.Lock()
_regions: dict[str, str] = {}
_process_with_clients: int | None = None


class BucketError(FramebankError):
    """A bucket cannot be used: it is missing, access is denied, or credentials or the extra are missing."""


class AccessDenied(BucketError):
    """The server refused a request. It may allow others in the same bucket."""


class KeysRefused(AccessDenied):
    """The server does not know the keys, or they have expired. So it refuses all requests."""


def split(url: str) -> tuple[str, str]:
    """Return a URL's bucket, as in `s3://name`, and its key. A key is taken as written, with no escapes."""
    scheme, _, rest = url.partition("://")
    name, _, key = rest.partition("/")
    if "@" in name or ":" in name:
        raise BucketError(f"{scheme}://...: a bucket's URL holds no keys, host or port; set them in the environment")
    if not re.fullmatch(r"[\w.$-]+", name):
        raise BucketError(f"{without_secrets(url)}: does not begin with the name of a bucket")
    return f"{scheme.lower()}://{name}", key


def client_for(bucket: str, for_upload: bool = False, retries_parts: bool = False) -> Any:
    """Return this process's client for a bucket.

    The client makes no retries, for the reasons at `with_retries`. With `retries_parts` it makes a few, so that one
    failed request of a multipart upload does not start the whole upload again.
    """
    global _process_with_clients
    if _process_with_clients not in (None, os.getpid()):
        # obstore's threads do not survive a fork, and a request would wait for them for ever.
        raise BucketError(
            f"{bucket}: cannot be reached from a forked process; start it with 'spawn', "
            "as in DataLoader(..., multiprocessing_context='spawn')"
        )
    # A client reads keys from a file only once, and tools that sign a user in write new ones there every hour.
    files = (_CONFIG_FILE, _CREDENTIALS_FILE) if bucket.startswith("s3://") else (_GOOGLE_FILE,)
    settings = *map(os.environ.get, _SETTINGS), *(_version_of(*file) for file in files)
    with _lock:
        client = _new_client(bucket, for_upload, retries_parts, timeout_seconds(), _regions.get(bucket), settings)
    _process_with_clients = os.getpid()
    return client


def forget_clients() -> None:
    """Have the next request look for credentials anew."""
    _new_client.cache_clear()


def follow_to_region(bucket: str, client: Any) -> bool:
    """Ask S3 for a bucket's region, which later clients then use. Return whether `client` has another one."""
    if not bucket.startswith("s3://"):
        return False
    if bucket not in _regions:
        session, seconds = _imported("botocore.session", bucket).Session(), timeout_seconds()
        config = _imported("botocore.config", bucket).Config(
            signature_version=_imported("botocore", bucket).UNSIGNED if _is_anonymous() else None,
            connect_timeout=seconds,
            read_timeout=seconds,
            retries={"total_max_attempts": 2},
        )
        try:
            s3 = session.create_client("s3", endpoint_url=client.config.get("endpoint"), config=config)
            answer = s3.head_bucket(Bucket=bucket.removeprefix("s3://"))
        except Exception as error:  # a refusal names the region too
            answer = getattr(error, "response", None) or {}
        with suppress(KeyError):
            _regions[bucket] = answer["ResponseMetadata"]["HTTPHeaders"]["x-amz-bucket-region"]
    return _regions.get(bucket) not in (None, client.config.get("region"))


@functools.lru_cache(64)
def _new_client(
    bucket: str, for_upload: bool, retries_parts: bool, timeout: float, region: str | None, _settings: object
) -> Any:
    stores = _imported("obstore.store", bucket)
    scheme, _, name = bucket.partition("://")
    limits = {"timeout": _TIMEOUTS_PER_UPLOAD * timeout} if for_upload else {"timeout": 86400, "read_timeout": timeout}
    # Plain HTTP is used only where the user has set an endpoint that begins with http://.
    options: dict[str, Any] = {"allow_http": True}
    options |= {limit: timedelta(seconds=seconds) for limit, seconds in limits.items()}
    retries = _RETRIES_PER_PART if retries_parts else 0
    common: dict[str, Any] = {"client_options": options, "retry_config": {"max_retries": retries}}
    if scheme == "s3":
        options |= _private_authority()
        common |= _aws_settings(bucket) | {"disable_bulk_delete": True} | ({"region": region} if region else {})
        _check_aws_settings(common.get("endpoint"))
    try:
        return {"s3": stores.S3Store, "gs": stores.GCSStore, "az": stores.AzureStore}[scheme](name, **common)
    except Exception:  # its message may quote a file of keys
        if scheme == "gs" and (kind := _google_credentials_type()) in _UNSUPPORTED_GOOGLE_TYPES:
            raise BucketError(
                f"{bucket}: Google credentials of the type {kind} cannot be used; take a service account's key, "
                "`gcloud auth application-default login`, or the machine's or pod's own account"
            ) from None
        raise BucketError(f"{bucket}: its account, credentials or endpoint are missing or not valid") from None


def _check_aws_settings(profile_endpoint: str | None) -> None:
    """Raise BucketError for a setting that cannot go into a request, at which obstore would panic."""
    for name in _HEADER_SETTINGS:
        if re.search(r"[^!-~]", os.environ.get(name, "")):
            raise BucketError(f"{name} has a space, a line ending or another character that it cannot have")
    endpoints = {name: os.environ.get(name) for name in _ENDPOINT_SETTINGS}
    for name, endpoint in (endpoints | {"the profile's endpoint_url": profile_endpoint}).items():
        parts = _ENDPOINT.fullmatch(endpoint or "")
        if endpoint and not (parts and int(parts["port"] or 0) < 2**16):
            raise BucketError(f"{name} must be a URL such as http://minio:9000, with no spaces or quotes")


def _path_of(variable: str, default: str) -> Path:
    return Path(os.path.expanduser(os.environ.get(variable, default)))


def _version_of(variable: str, default: str) -> tuple[int, ...]:
    """Return what changes when a file of settings is written. It is empty if there is no such file."""
    with suppress(OSError):
        status = _path_of(variable, default).stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return ()


def _google_credentials_type() -> object:
    with suppress(OSError, ValueError, AttributeError):
        return json.loads(_path_of(*_GOOGLE_FILE).read_bytes()).get("type")
    return None


def _private_authority() -> dict[str, bytes]:
    """Return the option that trusts the certificates in `AWS_CA_BUNDLE`, as AWS's own tools do."""
    try:
        return {"root_certificate": Path(path).read_bytes()} if (path := os.environ.get("AWS_CA_BUNDLE")) else {}
    except OSError as error:
        raise BucketError(f"AWS_CA_BUNDLE: {error.filename} cannot be read: {error.strerror}") from error


def _is_anonymous() -> bool:
    return os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("true", "1", "yes", "on")


def _aws_settings(bucket: str) -> dict[str, Any]:
    """Return what botocore finds. obstore reads the environment, but knows no profiles or single sign-on."""
    has_config, is_anonymous = bool(_version_of(*_CONFIG_FILE)), _is_anonymous()
    has_keys = os.environ.get("AWS_ACCESS_KEY_ID") and os.environ.get("AWS_SECRET_ACCESS_KEY")
    if (has_keys or is_anonymous) and not has_config:
        return {}  # importing botocore would add a quarter of a second to a search
    session = _imported("botocore.session", bucket).Session()
    endpoints = _imported("botocore.configprovider", bucket).ConfiguredEndpointProvider
    try:
        settings = {
            "endpoint": endpoints(session.full_config, session.get_scoped_config(), "s3").provide(),
            "region": os.environ.get("AWS_REGION") or session.get_config_variable("region"),
        }
        credentials = None if is_anonymous else session.get_credentials()
        if credentials is not None:
            credentials.get_frozen_credentials()
    except Exception as error:
        raise _not_loaded(bucket, error) from None
    if credentials is None and not is_anonymous:
        raise BucketError(
            f"{bucket}: no AWS credentials were found; set AWS_PROFILE or AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or AWS_SKIP_SIGNATURE=true for a public bucket"
        )

    def current_keys() -> dict[str, Any]:
        try:
            keys = credentials.get_frozen_credentials()  # type: ignore[union-attr]
        except Exception as error:
            raise _not_loaded(bucket, error) from None
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(UTC) + _KEYS_LAST,
        }

    settings["credential_provider"] = None if is_anonymous else current_keys
    return {name: value for name, value in settings.items() if value}


def _not_loaded(bucket: str, error: Exception) -> BucketError:
    """Name only the error's type, since its message may quote what a credential process printed."""
    return BucketError(f"{bucket}: the AWS credentials cannot be loaded ({type(error).__name__})")


def _imported(module: str, bucket: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise BucketError(f"{bucket}: buckets need an extra; run pip install 'framebank[buckets]'") from None
