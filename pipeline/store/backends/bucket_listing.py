"""One recursive listing of a store in a bucket, which spares a request for each folder and file."""

import json
from collections import defaultdict
from collections.abc import Callable

from framebank.pipeline.remote import objects
from framebank.pipeline.remote.objects import ObjectInfo
from framebank.pipeline.store.backends.cache import cached_copy

MAX_FOREIGN_OBJECTS = 2000
"""Where a store's prefix has more objects that are not the store's, listing each of the store's folders is quicker."""


class BucketListing:
    """The objects below a prefix, and the folders that their keys imply."""

    def __init__(self, prefix: str, found: list[ObjectInfo], earlier_etags: dict[str, str]) -> None:
        self.prefix = prefix
        self.objects = {info.url: info for info in found}
        self.names: dict[str, set[str]] = defaultdict(set)
        """What is in each folder, by the folder's URL."""
        for url in self.objects:
            while len(url) > len(prefix):
                url, _, name = url.rpartition("/")
                self.names[url].add(name)
        # The empty objects that stand for folders have lost their closing slash, so they may seem out of order.
        urls = [info.url for info in found if info.size]
        self._is_in_order = urls == sorted(urls)
        self._earlier_etags = earlier_etags

    @classmethod
    def of(cls, prefix: str, is_store_folder: Callable[[str], bool], mark: str) -> "BucketListing | None":
        """List a prefix, or return None if too many of its objects lie outside the store's folders.

        The ETags of the objects named `mark` are noted in the cache, for the next listing to compare with.
        """
        note = cached_copy(prefix, "marks")
        earlier_etags, found, foreign_count = json.loads(note.read() or "{}"), [], 0
        for info in objects.listing(f"{prefix}/"):
            found.append(info)
            foreign_count += not is_store_folder(info.url[len(prefix) + 1 :].partition("/")[0])
            if foreign_count > MAX_FOREIGN_OBJECTS:
                return None
        etags = {info.url: info.etag for info in found if info.etag and info.url.endswith(f"/{mark}")}
        if etags != earlier_etags:
            note.write(json.dumps(etags).encode())
        return cls(prefix, found, earlier_etags)

    def covers(self, url: str) -> bool:
        return f"{url}/".startswith(f"{self.prefix}/")

    def has_stood_still(self, mark_url: str) -> bool:
        """Tell whether a feature's merge mark was unchanged, so no deletion began, while the shards were listed.

        A listing goes through the keys in order, so it came to the mark after the shards. A mark is never deleted, and
        never gets the same content twice. So the mark was unchanged if it is absent, or if it still has the ETag from
        an earlier listing, which had ended before this one began.
        """
        mark = self.objects.get(mark_url)
        return self._is_in_order and (mark is None or mark.etag == self._earlier_etags.get(mark_url, object()))
