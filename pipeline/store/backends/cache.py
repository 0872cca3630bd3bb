"""The disk cache of stores: copies of a bucket's objects, and what cannot be derived into a read-only store."""

import os

from framebank.system.cache import Cache, CachedFile
from framebank.system.environment import setting

LIMIT_VARIABLE = "FRAMEBANK_CACHE_GB"
_DEFAULT_GB = 20
# These decide which server a URL means.
_SERVER_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT", "AWS_PROFILE"),
    "az": ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}


def store_cache() -> Cache:
    return Cache("stores", int(setting(LIMIT_VARIABLE, _DEFAULT_GB) * 1e9), f", or lower {LIMIT_VARIABLE}")


def cached_copy(url: str, version: str = "") -> CachedFile:
    """Return the place in the cache for what is at a URL or path, or for one `version` of it."""
    server = [os.environ.get(name) for name in _SERVER_VARIABLES.get(url[:2], ())]
    return store_cache().file(server, url, version)
