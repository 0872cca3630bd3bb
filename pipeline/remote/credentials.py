"""Taking credentials out of the URLs in a user's text, and nothing else.

A source's own URL is treated more strictly, by `urls.without_secrets`, since nobody reads or filters by it.
"""

import re
from urllib.parse import quote, unquote

from framebank.pipeline.remote.urls import is_signing_field

_URL = re.compile(r'\b[a-z][a-z0-9+]{1,15}://[^\s"<>\\]+', re.IGNORECASE)
# A user's name alone, as in `ssh://git@host`, is no secret unless it is as long as a token.
_PASSWORD = re.compile(r"^([^/]*://)(?:[^/?#:]*:[^/?#]*@|[^/?#@]{20,}@|[^/?#:\[]*:(?!\d*(?:[/?#]|$))[^@]*@)")
_SIGNATURE = re.compile(r"(x-(amz|goog|oss)-)?signature|sig|sign|hmac|hdn(ts|ea)")
_CREDENTIAL = re.compile(
    r"(.*[_.-]|access|auth|api|id|client|user|security|refresh|session|oauth)?"
    r"(token|secret|password|passwd|pwd|passcode|credentials?|jwt)_*"
    r"|pass|auth|authorization|(.*[_-])?(api|access|secret|private|auth|subscription)[_-]?key|(j|php)?sess(ion)?[_-]?id"
)
_PAGING = re.compile(r"(next|page|nextpage|next[_-]page|continuation|pagination)[_-]?token")
# Under these names a word such as `keynote` is data, and a long run of letters and digits is a key.
_MAYBE_CREDENTIAL = re.compile(r"key|session|sid|md5|rlkey|resourcekey")
_LIKE_A_KEY = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w%=+-]{20,}")
_WEB_TOKEN = re.compile(r"eyJ[\w-]+\.[\w-]+\.[\w-]*")
_DEEPEST_URL = 3


def without_credentials(text: str, depth: int = 0) -> str:
    """Return a text as it was typed, except for the passwords, tokens and signatures in its URLs."""
    return _URL.sub(lambda url: _clean(url[0], depth), text) if "://" in text else text


def _clean(url: str, depth: int) -> str:
    address, mark, fragment = _PASSWORD.sub(r"\1", url).partition("#")
    path, question_mark, query = address.partition("?")
    return path + _clean_fields(question_mark, query, depth) + _clean_fields(mark, fragment, depth)


def _clean_fields(mark: str, query: str, depth: int) -> str:
    """Drop the secret fields of a query or a fragment, and with the last one its leading `mark`."""
    fields = [field.partition("=") for field in query.split("&")]
    names = [unquote(name).lower() for name, _, _ in fields]
    is_signed = any(
        _SIGNATURE.fullmatch(name) and _is_long(value) for name, (*_, value) in zip(names, fields, strict=True)
    )
    is_signed |= any(name.endswith("-signature") for name in names)
    kept = []
    for name, (written_name, equals, value) in zip(names, fields, strict=True):
        if (is_signed and (is_signing_field(name, names) or _SIGNATURE.fullmatch(name))) or _is_secret(name, value):
            continue
        if "://" in (inner := unquote(value)) and depth < _DEEPEST_URL:
            cleaned = without_credentials(inner, depth + 1)
            value = value if cleaned == inner else quote(cleaned, safe="")
        kept.append(written_name + equals + value)
    return mark + "&".join(kept) if kept else ""


def _is_secret(name: str, value: str) -> bool:
    if _CREDENTIAL.fullmatch(name) and not _PAGING.fullmatch(name):
        return bool(value)
    return bool(_WEB_TOKEN.fullmatch(value) or (_MAYBE_CREDENTIAL.fullmatch(name) and _LIKE_A_KEY.fullmatch(value)))


def _is_long(value: str) -> bool:
    """Tell a signature from a word, as in `sign=stop`."""
    return len(value) >= 16 or not value.isalpha()
