import glob
import os
import random

import pytest

from framebank.pipeline.sources.finding.in_archive import archive_folder
from framebank.pipeline.sources.finding.listing import Sources
from framebank.pipeline.sources.finding.video_names import is_hidden
from framebank.pipeline.sources.finding.walking import FlatFolder, walk
from tests.archives import pack, private_cache  # noqa: F401

pytestmark = pytest.mark.usefixtures("private_cache")

FOLDERS = ["a", "ab", "a.b", "a-b", "b", "é ü", ".h"]
FILES = ["x.mp4", "x.mkv", "a.MOV", "ab.mp4", "é.mp4", ".x.mp4", "x.json", "x.jpg", "notes"]
FOLDER_GLOBS = ["*", "*", "**", "**", "a*", "?", "[ab]", "[!a]*", ".*", "a", ".h"]
FILE_GLOBS = ["*", "*", "**", "*.mp4", "*.m??", "x.*", ".*", "[a-x]*", "x.mp4"]


def random_tree(generator):
    paths = ([*generator.choices(FOLDERS, k=generator.randrange(4)), generator.choice(FILES)] for _ in range(80))
    return list(dict.fromkeys(map("/".join, paths)))


def random_glob(generator):
    return "/".join([*generator.choices(FOLDER_GLOBS, k=generator.randrange(3)), generator.choice(FILE_GLOBS)])


def videos_among(names):
    return sorted(name for name in names if name.lower().endswith((".mp4", ".mkv", ".mov")))


def pythons_files(root, pattern):
    """Without `**`, a folder that matches stands for all that is in it."""
    matches = set(glob.glob(pattern, root_dir=root, recursive=True))
    if "**" not in pattern:
        matches |= {name for match in matches for name in glob.glob(f"{match}/**", root_dir=root, recursive=True)}
    return {name for name in matches if os.path.isfile(f"{root}/{name}")}


def walked_files(top, pattern):
    for folder, files, subfolders, _ in walk(top, lambda path, reason: None, pattern):
        yield from (file.path for file in files)
        for entry in subfolders if "**" not in pattern else ():
            yield from walked_files(folder.subfolder(entry), "**")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_glob_finds_what_pythons_does_on_a_disk_in_a_bucket_and_in_an_archive(tmp_path, web, aws, seed):
    aws(web.url)
    generator, root = random.Random(seed), web.folder / "bucket/tree"
    names = random_tree(generator)
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    for suffix in ("tar", "zip"):
        archive = pack(tmp_path / f"tree.{suffix}", dict.fromkeys(names, "{}"))
        assert sorted(source.file_name() for source in Sources(archive)) == videos_among(pythons_files(root, "**"))
    patterns = [pattern for pattern in (random_glob(generator) for _ in range(50)) if pythons_files(root, pattern)]
    assert len(patterns) > 20
    for pattern in patterns:
        expected = pythons_files(root, pattern)
        assert sorted(walked_files(archive_folder(names), pattern)) == sorted(expected), pattern
        local, remote = Sources(f"{root}/{pattern}"), Sources(f"s3://bucket/tree/{pattern}")
        assert sorted(os.path.relpath(source.path, root) for source in local) == videos_among(expected), pattern
        in_bucket = [source.path.partition("/tree/")[2] for source in remote]
        if "/." in f"/{pattern}":  # in a bucket, this also uncovers the hidden names that it matches at other depths
            in_bucket = [name for name in in_bucket if name in expected or "/." not in f"/{name}"]
        assert sorted(in_bucket) == videos_among(expected), pattern


@pytest.mark.parametrize("pattern", ["**/*/", "**/../x.mp4", "**/./*.mp4", "*/../a/*"])
def test_a_glob_on_a_disk_may_have_dots_and_a_closing_slash(tmp_path, pattern):
    for name in ("x.mp4", "top/x.mp4", "top/a/x.mp4", "top/a/b/x.mp4", "other/x.mp4"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    expected = {os.path.normpath(tmp_path / "top" / name) for name in pythons_files(tmp_path / "top", pattern)}
    assert sorted(source.path for source in Sources(f"{tmp_path}/top/{pattern}")) == sorted(expected)


def test_a_flat_listing_is_read_once_and_no_further_than_the_walk_has_come():
    asked = []

    def pages():
        for page in (["a/1", "a/b/2"], [], ["a/b/3", "c/4"], ["c/5", "d/6"]):
            asked.append(page)
            yield [(path, None) for path in page]

    files = walked_files(FlatFolder("", pages(), is_hidden), "[ad]/**")
    assert [(path, len(asked)) for path in files] == [("a/1", 1), ("a/b/2", 1), ("a/b/3", 3), ("d/6", 4)]


def test_a_key_may_have_more_levels_than_python_has_frames():
    path = "a/" * 1200 + "x.mp4"
    assert list(walked_files(FlatFolder("", [[(path, None)]], is_hidden), "**/*.mp4")) == [path]
