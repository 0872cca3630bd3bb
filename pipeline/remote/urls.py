"""Recognising URLs, and taking the secrets out of them."""

import hashlib
import os
import re
from urllib.parse import unquote

_BUCKET_SCHEMES = ("s3://", "gs://", "az://")
_WEB_SCHEMES = ("http://", "https://")
# The second form is a password in which a slash was not escaped.
_USER_AND_PASSWORD = re.compile(r"^([^/]*://)(?:[^/?#]*@|[^/?#:\[]*:(?!\d*(?:[/?#]|$))[^@]*@)")
# What S3, Google Cloud, Azure, Alibaba, CloudFront and Akamai add to a URL when they sign it.
_SIGNING = re.compile(
    r"x-(amz|goog|oss|id)(-.*)?|response-.*|(aws|oss)accesskeyid|googleaccessid|key-pair-id|keyname|policy"
    r"|sig(nature)?|hmac|exp(ires?|iry)?|hdn(ts|ea)|__token__"
)
_SIGNING_BESIDE_SIG = re.compile(r"s[vspetri]|srt|spr|sip|ses|sdd|scid|s[aku]oid|sktid|sk[tesv]|rsc[cdelt]")
_CREDENTIAL = re.compile(r"token|secret|pass|pwd|auth(?!or$)|credential|jwt|session|sign|md5|hash|(api|access).?key")
_IDENTIFYING = re.compile(r"v|video|(.*[_-]|file|video|clip|asset|media|version)?id|file(name)?|name|path")
_DIGESTED = re.compile(r"~[0-9a-f]{16}")
_SCRIPT_SUFFIXES = ("", ".php", ".asp", ".aspx", ".ashx", ".jsp", ".cgi", ".py", ".do", ".html")
# A longer value under an unknown name may be a token.
_LONGEST_PLAIN_VALUE = 15


def is_bucket_url(text: str) -> bool:
    return text[:5].lower() in _BUCKET_SCHEMES


def is_web_url(text: str) -> bool:
    return text[:8].lower().startswith(_WEB_SCHEMES)


def is_url(text: str) -> bool:
    """Tell whether this is a URL that framebank itself can read."""
    return is_bucket_url(text) or is_web_url(text)


def without_query(location: str) -> str:
    """Return the part of a path or URL that ends in the file's name. In a bucket, `?` and `#` belong to the key."""
    return re.split(r"[?#]", location, maxsplit=1)[0] if is_web_url(location) else location


def names_a_file(url: str) -> bool:
    """Tell whether a web URL's path is that of a file, rather than of a program that picks one by the query."""
    return os.path.splitext(without_query(url).split("/", 3)[-1])[1].lower() not in _SCRIPT_SUFFIXES


def without_secrets(location: str) -> str:
    """Return a path or URL as it may be stored and shown. It stays the same when the URL is signed anew.

    A value that may be a secret, but may also tell one video from another, is replaced by its digest.
    """
    if "://" not in location:
        return location
    location = _USER_AND_PASSWORD.sub(r"\1", location)
    if not is_web_url(location):
        return location
    address, _, query = location.partition("#")[0].partition("?")
    fields = [field.partition("=") for field in query.split("&") if field]
    names = [unquote(name).lower() for name, _, _ in fields]
    is_identified = names_a_file(address) or any(map(_IDENTIFYING.fullmatch, names))
    kept = []
    for name, (written_name, equals, value) in zip(names, fields, strict=True):
        is_credential = bool(_CREDENTIAL.search(name))
        if is_signing_field(name, names) or (is_credential and is_identified):
            continue
        if not equals:
            kept.append(written_name if len(written_name) <= _LONGEST_PLAIN_VALUE else _digested(written_name))
            continue
        is_plain = len(value) <= _LONGEST_PLAIN_VALUE or (_IDENTIFYING.fullmatch(name) and "?" not in unquote(value))
        kept.append(f"{written_name}={value if is_plain and not is_credential and name != 'key' else _digested(value)}")
    return address + ("?" + "&".join(kept) if kept else "")


def is_signing_field(name: str, names: list[str]) -> bool:
    """Tell whether a query's field, among all its `names` in lower case, is one that signing a URL adds."""
    return bool(_SIGNING.fullmatch(name) or ("sig" in names and _SIGNING_BESIDE_SIG.fullmatch(name)))


def _digested(value: str) -> str:
    if _DIGESTED.fullmatch(value):
        return value
    return "~" + hashlib.sha256(value.encode("utf-8", "surrogateescape")).hexdigest()[:16]
