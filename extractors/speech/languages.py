"""The languages that Whisper knows, by their ISO 639 codes."""

import re

from framebank.errors import UsageError
from framebank.spelling import option

_NAMES = """
af=afrikaans am=amharic ar=arabic as=assamese az=azerbaijani ba=bashkir be=belarusian bg=bulgarian bn=bengali
bo=tibetan br=breton bs=bosnian ca=catalan cs=czech cy=welsh da=danish de=german el=greek en=english es=spanish
et=estonian eu=basque fa=persian fi=finnish fo=faroese fr=french gl=galician gu=gujarati ha=hausa haw=hawaiian
he=hebrew hi=hindi hr=croatian ht=haitian_creole hu=hungarian hy=armenian id=indonesian is=icelandic it=italian
ja=japanese jv=javanese ka=georgian kk=kazakh km=khmer kn=kannada ko=korean la=latin lb=luxembourgish ln=lingala
lo=lao lt=lithuanian lv=latvian mg=malagasy mi=maori mk=macedonian ml=malayalam mn=mongolian mr=marathi ms=malay
mt=maltese my=myanmar ne=nepali nl=dutch nn=nynorsk no=norwegian oc=occitan pa=punjabi pl=polish ps=pashto
pt=portuguese ro=romanian ru=russian sa=sanskrit sd=sindhi si=sinhala sk=slovak sl=slovenian sn=shona so=somali
sq=albanian sr=serbian su=sundanese sv=swedish sw=swahili ta=tamil te=telugu tg=tajik th=thai tk=turkmen tl=tagalog
tr=turkish tt=tatar uk=ukrainian ur=urdu uz=uzbek vi=vietnamese yi=yiddish yo=yoruba yue=cantonese zh=chinese
"""
CODES = {name: code for code, name in re.findall(r"(\w+)=(\w+)", _NAMES)}
"""By the language's name in English."""
_ALIASES = {"jw": "jv", "nb": "no", "iw": "he", "fil": "tl", "filipino": "tl", "mandarin": "zh", "burmese": "my"}


def code_of(text: str) -> str | None:
    """Return the code of a language that is given by a code, a tag such as `de-DE`, or its name in English."""
    name = text.strip().lower().replace(" ", "_")
    first = re.split("[-_]", name)[0]
    return first if first in CODES.values() else CODES.get(name) or _ALIASES.get(first)


def checked_language(text: str | None) -> str | None:
    """Return the code of the language that a user names, or None if it is to be found."""
    if text is None or text.strip().lower() == "auto":
        return None
    if code := code_of(text):
        return code
    raise UsageError(
        f"{option('language', text)}: Whisper knows no such language. Leave the option out to have each language "
        f"found, or give a name in English, such as German, or one of {', '.join(CODES.values())}"
    )
