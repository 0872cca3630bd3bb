"""What the tests of earlier formats share: having a release make stores, and comparing its hits with today's."""

import json
import shutil

import h5py
import numpy as np

from tests import released

# A release runs these before and after a test's own lines, which make `store` and put what they read into `found`.
_PROLOGUE = """
import json, os, sys
from pathlib import Path
import framebank
from framebank.index.ann import building
from tests.heads.world import captioned

os.chdir(sys.argv[1])
"""
_EPILOGUE = """
captioned("trained", Path("captions.csv"), count=60)
framebank.train("laff", "trained", "captions.csv", "head", settings={"epochs": 1})
building._PROBES, building._MEASURED = 120, 20
framebank.build_index("trained", model="words")
hits = [framebank.search("w1 w2", "trained", **ranking) for ranking in ({"model": "words"}, {"head": "head"})]
print(json.dumps(found | {"hits": [[(hit.video, hit.score) for hit in ranked] for ranked in hits]}))
"""


def made_by(release, format_version, folder, script):
    """Have a release run `script` in `folder`, and then make the store `trained`, with an index, and a `head`.

    Return the folder, and the script's `found` with the `hits` of the feature and of the head.
    """
    (folder / "make.py").write_text(_PROLOGUE + script + _EPILOGUE)
    result = released.python(release, folder / "make.py", folder)
    assert result.returncode == 0, result.stderr
    for path in folder.glob("store/*/*.h5"):
        with h5py.File(path) as file:
            assert file.attrs["format_version"] == format_version
    return folder, json.loads(result.stdout)


def copied_here(made, *more_stores):
    """Copy the stores and the head of `made_by` into the current folder, and return what the release read from them."""
    folder, found = made
    for name in ("store", "trained", "head", *more_stores):
        shutil.copytree(folder / name, name)
    return found


def assert_same_hits(rankings, expected_rankings):
    for hits, expected in zip(rankings, expected_rankings, strict=True):
        assert [hit.video for hit in hits] == [video for video, _ in expected]
        np.testing.assert_allclose([hit.score for hit in hits], [score for _, score in expected], atol=1e-4)
