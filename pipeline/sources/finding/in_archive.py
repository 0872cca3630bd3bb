"""Finding the wanted members of an archive."""

from collections.abc import Iterable

from framebank.pipeline.sources.archives.contents import is_hidden_member
from framebank.pipeline.sources.finding.choosing import Chooser, FileVerdict
from framebank.pipeline.sources.finding.walking import FlatFolder, walk

WANTED = (FileVerdict.VIDEO, FileVerdict.IMAGE)


def archive_folder(names: Iterable[str]) -> FlatFolder:
    """Return the top folder of an archive that has these members."""
    return FlatFolder("", [((name, None) for name in names)], is_hidden_member)


def member_verdicts(names: Iterable[str], chooser: Chooser) -> dict[str, FileVerdict]:
    """Judge the members that are not hidden. Their first bytes are not read, so `UNDECIDED` ones are not taken."""
    # An archive's hidden members are counted one by one, by the caller, and not once for each hidden folder.
    matches = walk(archive_folder(names), lambda path, reason: None)
    return {file.path: chooser.verdict(file.path) for each in matches for file in each.files}


def wanted_members(verdicts: dict[str, FileVerdict]) -> list[str]:
    return [name for name, verdict in verdicts.items() if verdict in WANTED]
