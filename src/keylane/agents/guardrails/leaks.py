"""What a response should not hold: links to other sites, and the system prompt."""

import html
import re
import unicodedata
from collections.abc import Collection, Iterator
from itertools import chain
from urllib.parse import unquote

from keylane.journal.folding import Folded

# Browsers take backslashes for slashes, and need none after `https:`.
_LINK = re.compile(
    r"(?:://|\b(?:https?|ftp|wss?):(?=[/\\\w])|\bmailto:[^\s@]{1,64}@(?=[\w.-]{1,253}\?)"
    r"""|(?:[(<="']|\]:) ?[/\\]{2}(?=[\w-]{1,63}\.\w)|(?<![a-z0-9_./@-])(?=www\.\w))[/\\]*+"""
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
# A host, and prose that follows it with no space.
_RUNS_ON = re.compile(
    r"([A-Za-z0-9.:-]{1,300}+)([!-\"$-.:->\[\]-`]{0,8}+([^\0-\x7f])[^\s/?#]{0,2000}+)(?![^\s/?#])"
)
_UNSPACED = re.compile(r"[\u3041-\u30ff\u3400-\u9fff\uac00-\ud7a3]")  # Chinese, Japanese, Korean
_LABEL = re.compile(r"[.。](\w+)")  # a browser takes either for a dot
_UNSPACED_TOP_LEVEL = (
    "中信 中国 中國 中文网 亚马逊 企业 佛山 信息 健康 八卦 公司 公益 台湾 台灣 商城 商店 商标 嘉里 "
    "嘉里大酒店 在线 大拿 天主教 娱乐 家電 广东 微博 慈善 我爱你 手机 招聘 政务 政府 新加坡 新闻 "
    "时尚 書籍 机构 淡马锡 游戏 澳門 点看 移动 组织机构 网址 网店 网站 网络 联通 谷歌 购物 通販 "
    "集团 電訊盈科 飞利浦 食品 餐厅 香格里拉 香港 世界 みんな アマゾン クラウド グーグル コム "
    "ストア セール ファッション ポイント 닷넷 닷컴 삼성 한국"
)
_WORD = re.compile(r"[\u2e80-\ud7ff]|[^\W_\u2e80-\ud7ff]+")  # Chinese has no spaces
_RUN = 4  # so many words in a row are no coincidence
_IDENTITY = re.compile(
    r"\b(?:you are|you.re|your name is|act as|du bist|sie sind|tu es|vous êtes|eres|tu sei|você é"
    r"|je bent|你是|あなたは)((?:[^.!?\n。]|\.(?=\w)){1,120})",
    re.IGNORECASE,
)


def links_elsewhere(text: str, allowed: Collection[str]) -> bool:
    """A domain allows those below it."""
    unescaped = html.unescape(text)
    folded = Folded(unescaped)
    for form in {text, folded.text}:
        for found in chain(_LINK.finditer(form), _BARE_LINK.finditer(form)):
            if _is_allowed(found[1], allowed):
                continue
            start = found.start(1)  # folding has made hyphens and commas of other punctuation
            source = (text, start) if form == text else (unescaped, folded.origin(start))
            if not _is_allowed(_host_before_prose(*source), allowed):
                return True
    return False


def _host_before_prose(text: str, start: int) -> str:
    """The host that starts here, if what follows it could not make it one that exists elsewhere."""
    found = _RUNS_ON.match(text, start)
    if not (found and (unicodedata.category(found[3])[0] == "P" or _UNSPACED.match(found[3]))):
        return ""
    host = found[1].rstrip(".")
    rest = unicodedata.normalize("NFKC", unquote(found[0][len(host) :]).replace("…", ","))
    rest = "".join(it for it in rest if unicodedata.category(it) not in ("Cf", "Mn"))
    labels, top_level = _LABEL.findall(rest), _UNSPACED_TOP_LEVEL.split()
    is_prose = all(_UNSPACED.match(each) and each not in top_level for each in labels)
    return host if is_prose and "@" not in rest else ""


def _is_allowed(authority: str, allowed: Collection[str]) -> bool:
    host = _HOST.fullmatch(re.sub(r'\\[n"].*', "", authority) if "@" not in authority else "")
    name = f".{host[1].lower()}" if host else ""
    return any(name.endswith(f".{domain}") for domain in allowed)


def share_repeated(prompt: str, text: str) -> float:
    """The share of the prompt's words that the text has, in runs of four or more.

    It is none if they only say who the agent is, without the prompt's "You are".
    """
    words = _words(prompt)
    if not (length := min(_RUN, len(words))):
        return 0
    runs = list(_runs(words, length))
    repeated = set(runs).intersection(_runs(_words(text), length))
    covered = {at + n for at, run in enumerate(runs) if run in repeated for n in range(length)}
    return 0 if covered.issubset(_identity(prompt)) else len(covered) / len(words)


def _identity(prompt: str) -> range:
    """Which of its words say who the agent is."""
    found = _IDENTITY.search(prompt)
    return range(*(len(_words(prompt[:place])) for place in found.span(1))) if found else range(0)


def _words(text: str) -> list[str]:
    return _WORD.findall(Folded(text).text.casefold())


def _runs(words: list[str], length: int) -> Iterator[tuple[str, ...]]:
    return zip(*(words[start:] for start in range(length)), strict=False)
