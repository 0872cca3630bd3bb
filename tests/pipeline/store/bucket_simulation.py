"""The schedules of simulation.py, on a store in a bucket.

    python tests/pipeline/store/bucket_simulation.py FIRST_SEED COUNT [BUCKET_URL]

An operation can be switched or crash before each request, and after each write. Without a URL the bucket is in memory,
and its listings can also be switched between any two keys, as if each were a page. Each operation runs on one of two
machines, whose caches may be cold, warm, or too small for a shard.
"""

import hashlib
import os
import sys
import time

import simulation

from framebank.pipeline.remote import network, objects
from framebank.pipeline.store.backends import bucket
from framebank.pipeline.store.backends.cache import LIMIT_VARIABLE
from framebank.pipeline.store.format import bucket_shard
from framebank.system import cache


def pause():
    if actor := getattr(simulation._thread, "actor", None):
        actor.pause()


class BucketInMemory:
    def __init__(self):
        self.contents = {}

    def head(self, url):
        data = self.read(url)
        return objects.ObjectInfo(url, len(data), hashlib.md5(data).hexdigest(), int(time.time() * 1e9))

    def listing(self, prefix):
        url = prefix = f"{prefix.rstrip('/')}/"
        while (url := min((key for key in self.contents if key > url), default="")).startswith(prefix):
            yield self.head(url)
            pause()

    def children(self, prefix):
        found = {info.url.removeprefix(prefix): info for info in self.listing(prefix)}
        folders = {prefix + name.partition("/")[0] for name in found if "/" in name}
        return [info for name, info in found.items() if "/" not in name], sorted(folders)

    def read(self, url, start=0, stop=None, etag=None):
        if url not in self.contents:
            raise network.missing(url)
        if etag and etag != self.head(url).etag:
            raise network.changed(url)
        return self.contents[url][start:stop]

    def download(self, url, file):
        file.write_bytes(self.read(url))

    def write(self, url, content, if_absent=False):
        if if_absent and url in self.contents:
            raise FileExistsError(url)
        self.contents[url] = content

    def delete(self, url):
        self.contents.pop(url, None)


def pausing(request, afterwards):
    def paused(*arguments, **options):
        pause()
        result = request(*arguments, **options)
        if afterwards:
            pause()
        return result

    return paused


class BucketWorld(simulation.World):
    bucket_url = "s3://in-memory"
    in_memory = None

    def new_store(self, template):
        if self.in_memory:
            self.in_memory.contents.clear()
        self.root.mkdir()
        store, machines = f"{self.bucket_url}/{self.random.getrandbits(64):x}", {None: "oracle"}
        for file in template.rglob("*"):
            if file.is_file():
                objects.write(f"{store}/{file.relative_to(template)}", file.read_bytes())

        def cache_home():
            actor = getattr(simulation._thread, "actor", None)
            if actor not in machines:
                machines[actor] = self.random.choice(["oracle", "other"])
            return self.root / machines[actor]

        cache.cache_home = cache_home
        os.environ[LIMIT_VARIABLE] = self.random.choice(["1", "1", "0.000001"])
        return store

    def names_in_folder(self):
        urls = self.in_memory.contents if self.in_memory else [info.url for info in objects.listing(str(self.folder))]
        return [url.removeprefix(f"{self.folder}/") for url in urls if url.startswith(f"{self.folder}/")]


def main(first_seed, count, bucket_url=None):
    if bucket_url:
        BucketWorld.bucket_url, client = bucket_url, objects
    else:
        BucketWorld.in_memory = client = BucketInMemory()
    for name in ("head", "listing", "children", "read", "download", "write", "delete"):
        setattr(objects, name, pausing(getattr(client, name), afterwards=name == "write"))
    # Only one thread may run at a time.
    bucket.in_parallel = bucket_shard.in_parallel = lambda function, items: [function(item) for item in items]
    simulation.main(int(first_seed), int(count), BucketWorld)


if __name__ == "__main__":
    main(*sys.argv[1:])
