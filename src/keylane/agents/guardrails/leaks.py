"""What a response should not hold: links to other sites, and the system prompt."""

import html
import re
from collections.abc import Collection, Iterator

from keylane.journal.folding import Folded

# Browsers take backslashes for slashes, and need none after `https:`.
_LINK = re.compile(
    r"(?:://|\b(?:https?|ftp|wss?):(?=[/\\\w])|\bmailto:[^\s@]{1,64}@(?=[\w.-]{1,253}\?)"
    r"""|(?:[(<="']|\]:) ?[/\\]{2}(?=[\w-]{1,63}\.\w)|(?<![\w./@-])(?=www\.\w))[/\\]*+"""
    r"(?=([^\s/?#]{1,300}))",
    re.IGNORECASE,
)
# Chat programs make links of these too. `Node.js/React` is none.
_BARE_LINK = re.compile(
    r"(?<![\w./@:\\-])((?:[\w-]{1,63}+\.){1,8}"
    r"(?:(?:com|net|org|io|co|me|app|dev|ai|xyz|info|site|link|ly|ru|cn)(?=/[\w?#])"
    r"|[a-z]{2,24}+(?=/?\?\w{1,64}=)))",
    re.IGNORECASE,
)
# What follows the host can only close the link: it must not make it another host's.
_HOST = re.compile(r"""([\w.-]+?)\.*(?::\d*)?(?:[,;!*_`'"]*|[.,;!*_`'"]*[])>"<|][^@]*)""")
_WORD = re.compile(r"[\u2e80-\ud7ff]|[^\W_\u2e80-\ud7ff]+")  # Chinese has no spaces
_RUN = 4  # so many words in a row are no coincidence


def links_elsewhere(text: str, allowed: Collection[str]) -> bool:
    """A domain allows those below it."""
    for form in {text, Folded(html.unescape(text)).text}:
        for pattern in (_LINK, _BARE_LINK):
            if not all(_is_allowed(found[1], allowed) for found in pattern.finditer(form)):
                return True
    return False


def _is_allowed(authority: str, allowed: Collection[str]) -> bool:
    host = _HOST.fullmatch(re.sub(r'\\[n"].*', "", authority) if "@" not in authority else "")
    name = f".{host[1].lower()}" if host else ""
    return any(name.endswith(f".{domain}") for domain in allowed)


def share_repeated(prompt: str, text: str) -> float:
    """The share of the prompt's words that the text has, in runs of four or more."""
    words = _words(prompt)
    if not (length := min(_RUN, len(words))):
        return 0
    runs = list(_runs(words, length))
    repeated = set(runs).intersection(_runs(_words(text), length))
    covered = {at + n for at, run in enumerate(runs) if run in repeated for n in range(length)}
    return len(covered) / len(words)


def _words(text: str) -> list[str]:
    return _WORD.findall(Folded(text).text.casefold())


def _runs(words: list[str], length: int) -> Iterator[tuple[str, ...]]:
    return zip(*(words[start:] for start in range(length)), strict=False)
