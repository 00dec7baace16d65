"""Finds personal data and keys in text. Every pattern is bounded, so time grows with the text.

A number is often known only by what stands before it: the same digits are a phone number after
"mobile", and none after "order".
"""

import ipaddress
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from typing import Literal

import phonenumbers
from stdnum import iban, luhn, numdb
from stdnum.us import itin, ssn

from keylane.journal.folding import Folded
from keylane.project.fields.guardrails import Entity

MAX_VALUES = 10_000
_LOOK_BACK = 48
_PLACEHOLDER = re.compile(r"\[[A-Z_]{3,11}_REDACTED\]")


class TooMany(Exception):
    """More distinct values than a run keeps track of."""


def find(fields: Iterable[tuple[str, str]], entities: Collection[Entity]) -> dict[str, Entity]:
    """The values in these texts, each of which comes after its label."""
    text = "\0".join(f"{label}: {Folded(each).text}" for label, each in fields)
    text = _PLACEHOLDER.sub("\0", text)  # or it would be the label of what follows
    found: dict[str, Entity] = {}
    for entity, detect in _DETECTORS.items():
        for value in detect(text) if entity in entities else ():
            found.setdefault(value, entity)
            if len(found) > MAX_VALUES:
                raise TooMany
    phones = (value for value, entity in found.items() if entity == "phone")
    forms: dict[str, Entity] = {form: "phone" for it in phones for form in _unprefixed(it)}
    return forms | found


def placeholder(entity: Entity) -> str:
    return f"[{entity.upper()}_REDACTED]"


def _before(text: str, place: int) -> str:
    """The words that lead up to a place, in lower case and with spaces between them."""
    near = text[max(place - _LOOK_BACK, 0) : place].rpartition("\0")[2]
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+|[#§]", near)).lower()


_FILLERS = r"s?(?: (?:number|no|nr|id|is|was|#))*$"
_AN_ID = re.compile(
    r"\b(?:order|invoice|tracking|shipment|ticket|reference|ref|transaction|serial|sku|isbn|ean"
    rf"|imei){_FILLERS}"
)
# These may also lead up to a phone number, which then has its separators.
_A_FIGURE = re.compile(
    r"\b(?:case|part|item|amount|total|price|cost|balance|timestamp|time|date|version|build|offset"
    rf"|count|duration|(?<!tax )id|(?:creat|updat|verifi|chang|start|end|add)ed at){_FILLERS}"
)
# Not the end of an id such as ORD-123, or of a fraction.
_STANDS_ALONE = re.compile(r"(?<![A-Za-z0-9])(?<![A-Za-z0-9][_-])(?<![0-9]\.)")
_GOES_ON = re.compile(r"[_-]?[A-Za-z0-9]")
_GROUP = re.compile(r"[0-9]+")
_NO_DIGIT = re.compile(r"[^0-9]+")


def _is_something_else(number: str, before: str) -> bool:
    return bool(_AN_ID.search(before) or (number.isdecimal() and _A_FIGURE.search(before)))


def _named_after(words: str) -> re.Pattern[str]:
    """As in "… is my phone", which counts for more than what stands before the number."""
    return re.compile(
        rf",? (?:is|was) (?:my|our|his|her|their) (?:(?:new|old|home|work|credit|debit) )?"
        rf"(?:{words})\b(?!'s| (?:order|invoice|claim|policy|serial|imei))",
        re.IGNORECASE,
    )


def _digits(text: str) -> str:
    return _NO_DIGIT.sub("", text)


_LETTER = r"A-Za-z0-9\u00c0-\u024f\u0300-\u04ff"
_LOCAL_PART = re.compile(rf"[{_LETTER}_][{_LETTER}_.%+'-]*+")
_DOMAIN = re.compile(rf"@(?:[{_LETTER}-]{{1,63}}+\.){{1,8}}(?![0-9])[{_LETTER}]{{2,24}}+")
_NO_DOMAINS = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp")  # as in logo@2x.png


def _emails(text: str) -> Iterator[str]:
    for local in _LOCAL_PART.finditer(text):
        domain = text.startswith("@", local.end()) and _DOMAIN.match(text, local.end())
        if domain and not domain[0].lower().endswith(_NO_DOMAINS):
            yield local[0] + domain[0]


_CARD = re.compile(r"(?<![0-9])(?=([2-6][0-9]{3}(?:(?:[ .\n-]| - |  )?[0-9]){9,15}))")
_CARD_GROUPS = re.compile(r"[0-9]{13,19}|[0-9]{4,8}(?:[^0-9]+[0-9]{4,12})+(?:[^0-9]+[0-9]{1,3})?")
_ISSUED = re.compile(
    r"4(?:\d{12}|\d{15}|\d{18})|(?:5[0-8]|2[2-7])\d{14}|3[47]\d{13}|3[0689]\d{12,14}"
    r"|(?:35|6\d)\d{14,17}"
)
_CARD_LABEL = re.compile(r"\b(?:card|cc|pan|visa|mastercard|amex)")
_CARD_AFTER = _named_after("card|visa|mastercard|amex")
_IN_ID = re.compile(r"-?[A-Za-z]")


def _cards(text: str) -> Iterator[str]:
    done = 0
    for found in _CARD.finditer(text):
        if (start := found.start()) < done:
            continue
        for number in filter(_is_card, _beginnings(found[1])):
            before, end = _before(text, start), start + len(number)
            in_id = not _STANDS_ALONE.match(text, start) or _IN_ID.match(text, end)
            other = in_id or (number.isdecimal() and _is_something_else(number, before))
            whole = not text[end : end + 1].isdecimal()
            labelled = _CARD_LABEL.search(before) or _CARD_AFTER.match(text, end)
            if whole and (not other or " " in number or labelled):
                done = end
                yield number
                break


def _beginnings(digits: str) -> list[str]:
    """The longest first. Another number may follow the one that is sought, as an expiry does."""
    return [digits[: group.end()] for group in _GROUP.finditer(digits)][::-1]


@lru_cache(maxsize=256)
def _is_card(number: str) -> bool:
    digits = _digits(number) if _CARD_GROUPS.fullmatch(number) else ""
    return bool(_ISSUED.fullmatch(digits) and luhn.is_valid(digits))


_SSN = re.compile(r"(?<![0-9])[0-9]{3}([ .-]?)[0-9]{2}\1[0-9]{4}(?![0-9]|-[0-9])")
_SSN_LABEL = re.compile(r"\b(?:ssns?|ss #|social|itin|tin|tax ?(?:payer )?id)\b")
_SSN_AFTER = _named_after("ssn|social|itin")


def _ssns(text: str) -> Iterator[str]:
    for found in _SSN.finditer(text):
        before, digits = _before(text, found.start()), _digits(found[0])
        named = _SSN_AFTER.match(text, found.end())
        if not named and _is_something_else(found[0], before):
            continue
        alone = _STANDS_ALONE.match(text, found.start()) and not _GOES_ON.match(text, found.end())
        valid = found[1] == "-" or (found[1] and (ssn.is_valid(digits) or itin.is_valid(digits)))
        if named or _SSN_LABEL.search(before) or (alone and valid):
            yield found[0]


_IBAN = re.compile(r"(?<![A-Za-z])(?=([A-Za-z]{2} ?[0-9]{2}(?:[ -]?[A-Za-z0-9]){11,30}))")


@lru_cache(maxsize=1024)
def _iban_pattern(country: str) -> re.Pattern[str] | None:
    structure = numdb.get("iban").info(country)[0][1].get("bban", "")
    length = sum(map(int, re.findall(r"\d+", structure))) + 4
    return re.compile(rf"(?:[ -]?[A-Za-z0-9]){{{length}}}(?![A-Za-z0-9])") if structure else None


def _ibans(text: str) -> Iterator[str]:
    for start in _IBAN.finditer(text):
        pattern = _iban_pattern(start[1][:2].upper())
        found = pattern.match(text, start.start()) if pattern else None
        if found and iban.is_valid(found[0], check_country=False):
            yield found[0]
            yield iban.compact(found[0])
            yield iban.format(found[0])


_IPV4 = re.compile(r"(?<![A-Za-z0-9])(?<![0-9]\.)(?:[0-9]{1,3}\.){3}[0-9]{1,3}(?!\.?[0-9])")
_IPV6 = re.compile(r"(?<![A-Za-z0-9])(?:[0-9A-Fa-f]{0,4}:){2,7}[0-9A-Fa-f]{0,4}(?![A-Za-z0-9])")
_VERSION_LABEL = re.compile(
    r"\b(?:version|ver|v|release|build|firmware)(?: is)?$"
    r"|(?:§|\b(?:(?:sub)?(?:section|clause)|article|paragraph|chapter|annex|appendix)s?)"
    r"(?: no| number)?(?:(?: [0-9]+){2,4}(?: and| or)?)*$"
)


def _addresses(text: str) -> Iterator[str]:
    for found in _IPV4.finditer(text):
        if _is_address(found[0]) and not _VERSION_LABEL.search(_before(text, found.start())):
            yield found[0]
    for found in _IPV6.finditer(text):
        address = found[0] if found[0].endswith("::") else found[0].removesuffix(":")
        # Short ones, such as those in `a[1::2]`, are more likely code.
        if len(address) > 6 and _digits(address) and _is_address(address):
            yield address


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


_KEY = re.compile(
    r"(?<![A-Za-z0-9_-])(?:"
    r"(?:sk-|[sr]k_(?:live|test)_|whsec_|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|xapp-|AIza|hf_"
    r"|gsk_|npm_|pypi-|shpat_)(?=[\w-]{0,64}[0-9A-Z])[\w-]{16,}+"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}(?![A-Za-z0-9])"
    r"|SG\.[\w-]{16,}+\.[\w-]{16,}+"
    r"|eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]{8,}+"
    r")|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[A-Za-z0-9+/=\s]*+(?:-----END [A-Z ]{0,32}-----)?",
    re.ASCII,
)
_LABELLED_KEY = re.compile(
    r"(?:bearer|(?:api|secret|access|private)[ _-]?key|(?:api|access|auth|refresh)[ _-]?token"
    r"|secret)s?(?: is)?[\"'` :=]{1,6}([\w+/.~-]{16,}+={0,2})",
    re.ASCII | re.IGNORECASE,
)


def _keys(text: str) -> Iterator[str]:
    yield from (found[0] for found in _KEY.finditer(text))
    for found in _LABELLED_KEY.finditer(text):
        if _digits(found[1]) and re.search("[A-Za-z]", found[1]):
            yield found[1].rstrip(".")


_PHONE = re.compile(
    r"(?<![0-9])(?=((?:\((?=\+?[0-9]{1,5}\)))?(?:\+ ?)?[0-9](?:[ ()./-]{0,3}[0-9]){6,17}))"
)
_AMID_NUMBERS = re.compile(r"(?<=[0-9)][ ()./-])|(?<=[0-9][ ()./-]{2})|(?<=[0-9] - )")
_PHONE_GOES_ON = re.compile(r"[:-]?[0-9]|[A-Za-wyz]")  # an x begins an extension
_NORTH_AMERICAN = re.compile(r"(?:1[ .-]?)?(?:\(\d{3}\)[ -]?|[2-9]\d\d[ .-])\d{3}[ .-]\d{4}")
_NO_PHONE = re.compile(  # a date, an amount, or a dotted address
    r"(?:19|20)\d\d([./-])\d\d?\1\d\d?\b|\d\d?([./-])\d\d?\2(?:19|20)\d\d\b"
    r"|\d\d?/\d\d?/\d\d\b|\d+\.\d\d?$|\d{1,3}(?:\.\d{1,3}){3}$"
)
_COORDINATE = re.compile(r"\+\d{1,3}\.\d{4,7}+(?!\.?\d|[ -]\d++(?!\.\d))")
_PLACE_LABEL = re.compile(r"\b(?:gps|lat|latitude|lon|lng|longitude|coordinates?)(?: [0-9]+)*$")
_PHONE_WORD = r"\b(?:\w*phones?|tel|telefon\w*|mobile?|cell|fax|whats ?app|msisdn)\b"
_OF_A_PHONE = (
    r"(?: (?:numbers?|num|no|nr|#|is|was|are|s|it|has|changed|now|new|still|to|me|us|at|on|ist"
    r"|lautet|home|work|office|contact|primary|value|e 164|[0-9]))*"
)
_PHONE_LABEL = re.compile(
    rf"{_PHONE_WORD}{_OF_A_PHONE}(?: (?:of|for)(?: [a-z]+){{1,3}} is)?$",
)
_PHONE_KEY = re.compile(rf"{_PHONE_WORD}{_OF_A_PHONE} [a-z]+{_OF_A_PHONE}$")  # before a colon
_PHONE_NEARBY = re.compile(rf"{_PHONE_WORD}(?: [a-z#]+){{0,4}}$")
_PHONE_AFTER = _named_after("(?:cell|tele)?phone|mobile|cell|landline|number|whatsapp|fax")
_A_RECORD = re.compile(
    r"\b(?:claim|policy|booking|contract|case)((?: (?:number|no|nr|id|#))*)(?: is| was)?$"
)
_CALL_LABEL = re.compile(
    r"\b(?:call\w*|text|sms|dial|ring|reach\w*|contact\w*|(?:my|his|her|our|their|new) number)\b"
    r"(?: [a-z#]+){0,3}$"
)
# Between them, these have the lengths and prefixes of most numbers that start with a 0.
_TRUNK_REGIONS = ("GB", "DE", "FR", "IN", "AU", "NL", "JP")


def _phones(text: str) -> Iterator[str]:
    done = 0
    for found in _PHONE.finditer(text):
        start, digits = found.start(), found[1]
        if start < done:
            continue
        amid = start > done + 3 and _AMID_NUMBERS.match(text, start)
        if amid and not ("+" in digits[:2] or _NORTH_AMERICAN.match(digits)):
            continue
        if number := _phone_at(text, start, digits):
            done = start + len(number)
            yield number


def _unprefixed(number: str) -> Iterator[str]:
    """Its digits, less what may be a country's code or a trunk prefix, to find it again by."""
    digits = _digits(number)
    forms = [digits.lstrip("0")]
    if "+" in number:
        forms = [_national(number) or digits]
    elif digits.startswith(("00", "011")):
        forms.append(_national("+" + re.sub("^(?:00|011)", "", digits)))
    elif len(digits) > 10 and _is_valid(f"+{digits}", None):
        forms.append(_national(f"+{digits}"))
    if len(digits) == 11 and digits[0] in "18" and "+" not in number:
        forms.append(digits[1:])
    return (form for form in forms if len(form) >= 7)


def _phone_at(text: str, start: int, digits: str) -> str | None:
    """The number that `digits` begin with."""
    numbers = [
        each
        for each in _beginnings(digits)
        if 7 <= len(_digits(each)) <= 15 and not _PHONE_GOES_ON.match(text, start + len(each))
    ]
    if not numbers:
        return None
    before = _before(text, start)
    nearby = labelled = None
    if re.search(_PHONE_WORD, before):
        is_key = text[max(start - 3, 0) : start].rstrip(' "').endswith(":")
        labelled = _PHONE_LABEL.search(before) or (_PHONE_KEY.search(before) if is_key else None)
        nearby = labelled or _PHONE_NEARBY.search(before)
    if "+" in digits[:2]:
        if not labelled and _is_coordinate(digits, before):
            return None
        valid = (each for each in numbers if _is_valid(each, None))
        possible = (each for each in numbers if _national(each) and not _NO_PHONE.match(each[1:]))
        return next(valid, None) or next(possible, None) or _first_if(nearby, numbers)
    if _NO_PHONE.match(digits) or not (nearby or _STANDS_ALONE.match(text, start)):
        return None
    if _PHONE_AFTER.match(text, start + len(numbers[0])):
        return numbers[0]
    record = _A_RECORD.search(before)
    if _AN_ID.search(before) or (record and record[1]):
        return None
    if record or _A_FIGURE.search(before):
        numbers = [each for each in numbers if not each.isdecimal()]
    calling = nearby or _CALL_LABEL.search(before)
    for number in numbers:
        if _NORTH_AMERICAN.fullmatch(number):
            return number
        grouped = not number.isdecimal() and not re.match(r"0[ .]", number)
        if number.lstrip("(").startswith("0") and (calling or grouped):
            if len(_digits(number)) >= 9 and _is_dialled(_digits(number)):
                return number
        elif calling and _is_valid(number, "US"):
            return number
    return _first_if(labelled, numbers)


def _is_coordinate(digits: str, before: str) -> bool:
    is_decimal = re.match(r"\+\d{1,3}\.\d", digits)
    return bool(is_decimal and (_COORDINATE.match(digits) or _PLACE_LABEL.search(before)))


def _is_dialled(digits: str) -> bool:
    """Whether these digits, which start with a 0, reach someone from one of the regions."""
    for code, pattern in map(_numbers_of, _TRUNK_REGIONS):
        if pattern.fullmatch(digits[1:]) and _is_valid(f"+{code}{digits[1:]}", None):
            return True
    abroad = (digits[len(it) :] for it in ("00", "0011", "010") if digits.startswith(it))
    return any(_is_valid(f"+{each}", None) for each in abroad)


@lru_cache
def _numbers_of(region: str) -> tuple[int | None, re.Pattern[str]]:
    """Its country's code, and a pattern for its numbers, which costs far less than parsing."""
    plan = phonenumbers.PhoneMetadata.metadata_for_region(region)
    assert plan
    kinds = (each for name, each in vars(plan).items() if name != "general_desc")
    patterns = (getattr(kind, "national_number_pattern", None) for kind in kinds)
    return plan.country_code, re.compile("|".join(filter(None, patterns)))


@lru_cache(maxsize=1024)
def _lengths(beginning: str) -> Collection[int]:
    """How many digits a number may have whose first three, after the +, are these."""
    for size in (1, 2, 3):
        code = int(beginning[:size])
        region = phonenumbers.region_code_for_country_code(code)
        if plan := phonenumbers.PhoneMetadata.metadata_for_region_or_calling_code(code, region):
            lengths = plan.general_desc.possible_length if plan.general_desc else ()
            return {size + trunk + each for each in lengths for trunk in (0, 1, 2)}
    return ()


def _first_if(wanted: object, numbers: list[str]) -> str | None:
    return numbers[0] if wanted and numbers else None


@lru_cache(maxsize=256)
def _parsed(number: str, region: Literal["US"] | None) -> phonenumbers.PhoneNumber | None:
    digits = _digits(number)
    if region:
        if len(digits.removeprefix("1")) != 10:
            return None
    elif len(digits) not in _lengths(digits[:3]):
        return None
    try:
        parsed = phonenumbers.parse(number, region)
    except phonenumbers.NumberParseException:
        return None
    reason = phonenumbers.is_possible_number_with_reason(parsed)
    return parsed if reason == phonenumbers.ValidationResult.IS_POSSIBLE else None


def _is_valid(number: str, region: Literal["US"] | None) -> bool:
    parsed = _parsed(number, region)
    return bool(parsed and phonenumbers.is_valid_number(parsed))


def _national(number: str) -> str:
    parsed = _parsed(number, None)
    return str(parsed.national_number) if parsed else ""


# Where two take the same text, the first names it.
_DETECTORS: dict[Entity, Callable[[str], Iterator[str]]] = {
    "api_key": _keys,
    "email": _emails,
    "iban": _ibans,
    "credit_card": _cards,
    "ssn": _ssns,
    "ip_address": _addresses,
    "phone": _phones,
}
