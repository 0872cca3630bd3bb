"""When a signed URL expires, and what to tell a user whose URL is refused."""

import base64
import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl

from framebank.pipeline.remote.urls import is_signing_field

_ADVICE = "extract a new manifest with fresh signatures, or `relocate` stored videos to a lasting place such as s3://"


def expiry_cause(address: str, now: float) -> str | None:
    """Return the cause of a failure if the URL says that it had expired by `now`, a Unix time."""
    with suppress(KeyError, IndexError, TypeError, ValueError, OverflowError, OSError, RecursionError):
        if (expiry := _expiry(_fields(address))).timestamp() <= now:
            return f"its signature expired at {expiry.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC; {_ADVICE}"
    return None


def denial_cause(address: str, status: int) -> str:
    """Return the cause of a failure for a URL that is denied, and that does not say that it has expired."""
    names = list(_fields(address))
    if any(is_signing_field(name, names) for name in names):
        return f"access is denied ({status}): its signature is wrong, or its key has expired; {_ADVICE}"
    return f"access is denied ({status}). If it needs a signature or a password, which no store keeps, {_ADVICE}"


def _fields(address: str) -> dict[str, str]:
    return {name.lower(): value for name, value in parse_qsl(address.partition("#")[0].partition("?")[2])}


def _expiry(fields: dict[str, str]) -> datetime:
    """Return when a URL with these query fields expires. Raises KeyError if they do not tell."""
    for prefix in ("x-amz-", "x-goog-"):  # version 4 of S3 and of Google Cloud
        if f"{prefix}expires" in fields:
            return _moment(fields[f"{prefix}date"]) + timedelta(seconds=int(fields[f"{prefix}expires"]))
    if "sig" in fields:  # Azure, where the key that signed it may end sooner
        return min(_moment(fields[name]) for name in ("se", "ske") if name in fields)
    if "policy" in fields:  # CloudFront's custom policy, in its own alphabet of Base64
        policy = json.loads(base64.b64decode(fields["policy"].translate(str.maketrans("-_~", "+=/"))))
        return datetime.fromtimestamp(policy["Statement"][0]["Condition"]["DateLessThan"]["AWS:EpochTime"], UTC)
    return datetime.fromtimestamp(int(fields["expires"]), UTC)  # version 2 of both, and CloudFront's canned policy


def _moment(text: str) -> datetime:
    moment = datetime.fromisoformat(text)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
