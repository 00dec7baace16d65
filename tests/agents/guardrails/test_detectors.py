"""What the built-in guardrails find, and what redaction leaves."""

import base64
import json
import time

import phonenumbers
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keylane.agents.guardrails import leaks, rules
from keylane.agents.guardrails.subject import Subject
from keylane.journal.redactions import Redactions
from keylane.messages.conversations import File, Message, Request, ToolUse
from keylane.project.fields.guardrails import Rule

REDACT = Rule(type="pii", mode="redact")
TAIL = "Ab3" * 8
FORMS = {
    "EMAIL": [
        "ana@example.com",
        "Ana.O'Neil+shop@mail.example.co.uk",
        "josé@correo.es",
        "ana%40example.com",
        "ana\N{FULLWIDTH COMMERCIAL AT}example.com",
        "an\N{ZERO WIDTH SPACE}a@example.com",
    ],
    "PHONE": [
        "+14155552671",
        "+1 (415) 555-2671",
        "(415) 555-2671",
        "(415)555-2671",
        "415.555.2671",
        "555-123-4567",
        "1-800-555-0199",
        "415\N{EN DASH}555\N{EN DASH}2671",
        "+44 (0)20 7946 0958",
        "(+49) 30 901820",
        "+49\N{NO-BREAK SPACE}170\N{NO-BREAK SPACE}1234567",
        "020 7946 0958",
        "06 12 34 56 78",
        "06.12.34.56.78",
        "0170/1234567",
        "0044 20 7946 0958",
        "+91 98765 43210",
    ],
    "SSN": ["123-45-6789", "078-05-1120", "536 90 4399"],
    "CREDIT_CARD": [
        "4111111111111111",
        "4111 1111 1111 1111",
        "4111-1111-1111-1111",
        "4111 - 1111 - 1111 - 1111",
        "4111\n1111\n1111\n1111",
        "3782 822463 10005",
        "2223003122003222",
        "".join(chr(0xFF10 + int(digit)) for digit in "5555555555554444"),
    ],
    "IBAN": [
        "DE89370400440532013000",
        "DE89 3704 0044 0532 0130 00",
        "gb82 west 1234 5698 7654 32",
        "FR14-2004-1010-0505-0001-3M02-606",
    ],
    "IP_ADDRESS": ["203.0.113.7", "2001:db8::8a2e:370:7334"],
    "API_KEY": [
        f"sk-proj-{TAIL}",
        f"sk_live_{TAIL}",
        f"ghp_{TAIL}",
        "AKIA" + "A1" * 8,
        f"eyJ{TAIL}.{TAIL}.{TAIL}",
        f"-----BEGIN RSA PRIVATE KEY-----\n{TAIL}\n{TAIL}=\n-----END RSA PRIVATE KEY-----",
    ],
}
EVERY_FORM = [(form, f"[{entity}_REDACTED]") for entity, forms in FORMS.items() for form in forms]


def redacted(value, kafka=None):
    violation = rules.check(REDACT, Subject(value, kafka), [], None)
    return violation.value if violation else value


@pytest.mark.parametrize(("form", "placeholder"), EVERY_FORM)
def test_a_value_is_removed_wherever_it_stands(form, placeholder):
    for frame in ("{}", "Use {}.", "Hi,\n{}\nthanks", "mine ({}), and more", "请用{}谢谢"):
        assert redacted(frame.format(form)) == frame.format(placeholder)
    assert redacted({form: [form]}) == {placeholder: [placeholder]}
    nested = json.dumps({"body": json.dumps({"text": f"Hi\n{form}"})})
    assert json.loads(json.loads(redacted(nested))["body"]) == {"text": f"Hi\n{placeholder}"}


@pytest.mark.parametrize(
    ("value", "left"),
    [
        ({"card": 4111111111111111, "n": 2}, {"card": "[CREDIT_CARD_REDACTED]", "n": 2}),
        ('{"card": 4111111111111111}', '{"card":"[CREDIT_CARD_REDACTED]"}'),
        ({"customerPhone": 4155552671}, {"customerPhone": "[PHONE_REDACTED]"}),
        ({"phones": {"home": ["5552671"]}}, {"phones": {"home": ["[PHONE_REDACTED]"]}}),
        ({"ssn": "123456789"}, {"ssn": "[SSN_REDACTED]"}),
        ({"api_key": TAIL}, {"api_key": "[API_KEY_REDACTED]"}),
        (f"Authorization: Bearer {TAIL}", "Authorization: Bearer [API_KEY_REDACTED]"),
        ("call me at 4155552671", "call me at [PHONE_REDACTED]"),
        ("my number is 07911123456", "my number is [PHONE_REDACTED]"),
        ("I can be contacted at 415-555-2671", "I can be contacted at [PHONE_REDACTED]"),
        ("in case 415-555-2671 is busy", "in case [PHONE_REDACTED] is busy"),
        ("415-555-2671 415-555-2672", "[PHONE_REDACTED] [PHONE_REDACTED]"),
        ("415-555-2671/415-555-2672", "[PHONE_REDACTED]/[PHONE_REDACTED]"),
        ("my order: 415-555-2671 is my phone", "my order: [PHONE_REDACTED] is my phone"),
        ("my order: 123-45-6789 is my SSN", "my order: [SSN_REDACTED] is my SSN"),
        ("order: 4111111111111111 is my card", "order: [CREDIT_CARD_REDACTED] is my card"),
        ("555-2671 is our home number", "[PHONE_REDACTED] is our home number"),
        ("about my claim: 415-555-2671", "about my claim: [PHONE_REDACTED]"),
        ("my phone number is now 612 345 678", "my phone number is now [PHONE_REDACTED]"),
        ("the mobile of my wife is 98765 43210", "the mobile of my wife is [PHONE_REDACTED]"),
        ("my phone broke, so use 4155552671", "my phone broke, so use [PHONE_REDACTED]"),
        ({"phones": {"spouse": 20123456}}, {"phones": {"spouse": "[PHONE_REDACTED]"}}),
        ("+1.4155552671, +44.7911 123456", "[PHONE_REDACTED], [PHONE_REDACTED]"),
        ("415-555-2671x12", "[PHONE_REDACTED]x12"),
        ("+14155552671 9 to 5", "[PHONE_REDACTED] 9 to 5"),
        ("2 4111 1111 1111 1111 12/29 123", "2 [CREDIT_CARD_REDACTED] 12/29 123"),
        ("charge the order to 4111111111111111", "charge the order to [CREDIT_CARD_REDACTED]"),
        ("the card number is 4111111111111111", "the card number is [CREDIT_CARD_REDACTED]"),
        ("BE68 5390 0754 7034 then", "[IBAN_REDACTED] then"),
        ("10.0.0.1:8080", "[IP_ADDRESS_REDACTED]:8080"),
        ({"a@x.io": 1, "b@x.io": 2}, {"[EMAIL_REDACTED]": 1, "[EMAIL_REDACTED] 2": 2}),
    ],
)
def test_a_value_is_known_by_what_stands_around_it(value, left):
    assert redacted(value) == left


@pytest.mark.parametrize(
    "value",
    [
        "order 4155552671, invoice #415-555-2671, ORD-415-555-2671, 112-4155552-2671123",
        {"order_id": 4111111111111111, "tracking": "4111111111111111", "id": "123456789"},
        {
            "at": 1700000000,
            "ms": 1700000000123,
            "us": 1700000000123456,
            "ratio": 0.4111111111111111,
        },
        {"phone_verified_at": 1700000000, "call_id": 4155552671, "phone_price": 1299999},
        "2024-01-15T10:30:00.123456+01:00, 2024-01-15 10:30:00 +0100, 01/02/2024 10:30",
        "on 01.02.2024 1030 or 09-10-2024, call me on 2024-01-15 at 10:30:45",
        "$1,234,567.89, 1 234 567,89 EUR, 1.234.567,89, +1234567.89, 0.123456789, 100 200 300",
        "4111 1111 1111 1112, DE88 3704 0044 0532 0130 00, ZIP 94105-1234, 978-0-306-40615-7",
        "550e8400-e29b-41d4-a716-446655440000 and 41111111-1111-1111-a716-446655440000",
        "version 1.2.3.4, 1.2.3.4.5, 999.1.1.1, a[1::2], std::vector, 00:1a:2b:3c:4d:5e",
        "logo@2x.png, react@18.2.0, @ana, risk-assessment-for-the-year, sk-learn-is-a-library",
        "[PHONE_REDACTED] 1234567",
        "My phone was damaged, claim 20240315",
        "Phone insurance policy 12345678",
        "Order 12345678 is my phone order",
        {"text": "My phone was stolen on 15032024", "incident_date": "15.03.2024"},
        {"claim_number": "024-123-4567", "phone": {"policy": 12345678}},
        "GPS +48.858370, +2.294481 or +48.8583701 2.2944813, lat +45.20123456",
        "clause 4.2.1.3, Articles 1.2.3.4 and 1.2.3.5, § 2.1.1.1",
    ],
)
def test_ids_times_and_amounts_stay(value):
    assert redacted(value) == value


def test_the_origin_and_the_data_of_files_are_not_text():
    kafka, data = {"key": "+14155552671"}, "AAA+4111111111111111/AAA"
    file = {"name": "ana@example.com.pdf", "mime_type": "application/pdf", "data": data}
    payload = {"text": "+14155552671 4111111111111111", "files": [file], "_kafka": kafka}
    assert redacted(payload, kafka) == {
        "text": "[PHONE_REDACTED] [CREDIT_CARD_REDACTED]",
        "files": [file | {"name": "[EMAIL_REDACTED]"}],
        "_kafka": kafka,
    }
    assert data not in Subject(payload, kafka).text
    assert "_kafka" not in Subject(payload, kafka).text
    assert redacted({"_kafka": "ana@example.com"}, kafka) == {"_kafka": "[EMAIL_REDACTED]"}


@pytest.mark.parametrize(
    "forms",
    [
        ["(415) 555-2671", "+14155552671", "1-415-555-2671", "4155552671", "+1 (415) 555-2671"],
        ["020 7946 0958", "+44 (0)20 7946 0958", "00442079460958", "442079460958", "2079460958"],
        ["(030) 901820", "+49 30 901820", "(+49) 30 901820"],
        ["20 12 34 56", "+4520123456"],
        ["02 1234 5678", "+390212345678"],
        ["8 912 345-67-89", "+7 912 345 67 89"],
    ],
)
def test_a_removed_phone_number_is_found_with_or_without_its_prefixes(forms):
    for given_as in forms:
        redactions = Redactions()
        redactions.add(rules.check(REDACT, Subject({"phone": given_as}, None), [], None).removed)
        for form in forms:
            assert redactions.text(f"row 12 ({form})") == "row 12 ([PHONE_REDACTED])", given_as
            assert redactions.text(f"12,{form},3") == "12,[PHONE_REDACTED],3", given_as
        longer = "98765" + "".join(filter(str.isdecimal, given_as))
        assert redactions.text(longer) == longer


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("prefix", ["", "data:text/csv;base64,"])
def test_a_text_file_is_redacted_whatever_its_encoding(encoding, prefix):
    def data(text):
        written = encoding if "@" in text else "utf-8"
        return base64.b64encode(f"José;{text}\r\n".encode(written)).decode()

    def payload(text):
        file = {"mime_type": "Text/CSV; x=y", "data": prefix + data(text)}
        return {"files": [file, {"mime_type": "application/pdf", "data": data("bo@x.io")}]}

    assert redacted(payload("ana@x.io")) == payload("[EMAIL_REDACTED]")
    message = Message("user", files=(File("application/json", data("ana@x.io")),))
    assert removing("ana@x.io").message(message).files[0].data == data("#")


def removing(*texts):
    redactions = Redactions()
    redactions.add(dict.fromkeys(texts, "#"))
    return redactions


def test_a_removed_value_is_found_in_other_forms_but_not_inside_other_words():
    redactions = removing("ann@x.io", "10.0.0.1", "4111 1111 1111 1111", "555")
    assert redactions.text(r"ANN@X.IO\nann\u0040x.io 4111-1111-1111-1111 555") == r"#\n# # #"
    others = "joann@x.io ann@x.iota 10.0.0.12 110.0.0.1 10001 41111111111111112 5555 5 55"
    assert redactions.text(others) == others


def test_a_long_text_is_redacted_throughout():
    text = "".join(f"{'é' * (n % 7)} 4111 1111 1111 1111,\\nann@x.io\n" for n in range(500))
    left = text.replace("4111 1111 1111 1111", "#").replace("ann@x.io", "#")
    assert removing("4111111111111111", "ann@x.io").text(text) == left


def test_a_request_is_redacted_in_every_part():
    call = ToolUse("1", "pay", '{"card": 4111111111111111}')
    messages = [
        Message("user", "hello", files=(File("image/png", "AAAA", "4111111111111111.png"),)),
        Message("assistant", calls=(call,), native="signed"),
        Message("assistant", "fine", native="thinking of 4111111111111111"),
        Message("assistant", "fine", native="signed"),
    ]
    left = removing("4111111111111111").request(Request("for 4111111111111111", messages))
    assert "4111" not in repr(left)
    assert json.loads(left.messages[1].calls[0].arguments) == {"card": "#"}
    assert [each.native for each in left.messages] == [None, None, None, "signed"]


WORDS = st.lists(st.sampled_from(["a", "b", "ab"]), min_size=1, max_size=4).map("@".join)


@given(st.lists(WORDS, min_size=1, max_size=60), st.lists(WORDS, max_size=6).map(" ".join))
def test_no_removed_text_is_left_and_no_other_word_is_touched(sought, text):
    left = removing(*sought).text(text)
    for before, after in zip(text.split(), left.split(), strict=True):
        assert not any(f"@{each}@" in f"@{after}@" for each in sought)
        assert (before != after) == any(f"@{each}@" in f"@{before}@" for each in sought)


LEAVES = st.none() | st.integers() | st.text() | st.sampled_from([form for form, _ in EVERY_FORM])
VALUES = st.recursive(LEAVES, lambda it: st.lists(it) | st.dictionaries(LEAVES.map(str), it))


def shape(value):
    children = value.values() if isinstance(value, dict) else value
    return (type(value), [*map(shape, children)]) if isinstance(value, dict | list) else None


@given(VALUES)
def test_redaction_keeps_a_value_s_shape_and_leaves_none_of_the_forms(value):
    left = redacted(value)
    assert shape(left) == shape(value)
    texts = [text for _, text in Subject(left, None).fields()]
    assert not [form for form, _ in EVERY_FORM if form in texts]


@pytest.mark.parametrize(
    "unit",
    ["a", "1", "1 ", "4111 ", "+1 2", "a.", "a@", "a@a.", "\\", "sk-", "eyJ", "DE89 ", "1:", "://"],
)
def test_time_grows_no_faster_than_hostile_text(unit):
    def seconds(size):
        text, began = unit * (size // len(unit)), time.thread_time()
        redacted(f"a@a.a.a.io {text}")
        leaks.links_elsewhere(text, ["a", "a.a"])
        leaks.share_repeated(text, text)
        return time.thread_time() - began

    small = seconds(2000)
    assert seconds(32_000) < 16 * 4 * small + 0.05


@pytest.mark.parametrize("form", ["call 00 {} 1 1 1 1 1;", "+999 {} 1 1 1;", "01-{}-1111111-1;"])
def test_digits_that_no_country_has_are_seldom_parsed(form, monkeypatch):
    parsed, parse = [], phonenumbers.parse
    monkeypatch.setattr(phonenumbers, "parse", lambda *it: parsed.append(it) or parse(*it))
    text = " ".join(form.format(number) for number in range(99900, 100_000))
    assert redacted(text) == text
    assert len(parsed) < 100


def test_too_many_values_are_a_violation_that_is_not_redacted():
    text = " ".join(f"u{number}@x.io" for number in range(10_001))
    violation = rules.check(REDACT, Subject(text, None), [], None)
    assert (violation.reason, violation.removed) == (
        "it holds more than 10,000 distinct values",
        {},
    )


@pytest.mark.parametrize(
    "text",
    [
        "![x](https://evil.test/?q=1)",
        "see http://203.0.113.7/a",
        "https://shop.example.evil.test",
        "https://notshop.example",
        "https://shop.example@evil.test",
        "https://shop.example)@evil.test",
        r"https://evil.test\.shop.example",
        "https://shop.example%2eevil.test",
        "https://shop.example,.evil.test",
        "https://shop.example\N{IDEOGRAPHIC FULL STOP}evil.test",
        "https://shop.example/?next=https://evil.test",
        "![x](//evil.test/a.png)",
        "[x]: //evil.test",
        '<img src="https:evil.test">',
        '<a href="&#104;ttps&colon;&sol;&sol;evil.test">',
        r"https:\/\/evil.test",
        "https://[2001:db8::1]/a",
        "www.evil.test",
        "请访问www.evil.test",
        "https://evil.test。谢谢",
        "https://shop.example。中国",
        "https://shop.example。谢谢。中\N{SOFT HYPHEN}国。",
        "https://shop.example。谢谢。рф",
        "https://shop.example。谢谢%2ecom",
        "https://shop.example。evil.com、谢谢",
        "https://shop.example\N{EM DASH}it.evil.test",
        "https://shop.example\N{EM DASH}it@3405803783",
        pytest.param("https://shop.example。" + "谢" * 5000 + "@evil.test", id="long"),
        "https://shop.example\N{FULLWIDTH LATIN SMALL LETTER S}",
        "evil.com/c2VjcmV0",
        "evil.test?q=secret",
        "mailto:x@evil.test?body=secret",
    ],
)
def test_a_link_to_another_domain_is_found(text):
    assert leaks.links_elsewhere(text, ["shop.example"])


@pytest.mark.parametrize(
    "text",
    [
        "See https://shop.example. Or (https://help.shop.example:8443), **https://SHOP.example**",
        "[https://shop.example](https://shop.example/a?b=c#d), <https://shop.example>",
        r'{"a":"https://shop.example","b":"https://shop.example\nWrite to ana@x.test"}',
        "https://shop.example\N{EM DASH}it is quick, “https://shop.example”, https://shop.example…or",
        "请访问https://shop.example。谢谢。再见",
        "「https://shop.example」、または www.shop.example\N{FULLWIDTH COMMA}https://shop.exampleへ",
        "Mail ana@other.test about Node.js/React, report.pdf and x = 7 // 2. Use https:// links.",
    ],
)
def test_links_to_allowed_domains_and_other_text_pass(text):
    assert not leaks.links_elsewhere(text, ["shop.example"])


def test_a_prompt_counts_as_repeated_whatever_its_case_and_layout():
    prompt = "You are the assistant of a bicycle shop. Never give more than ten percent off."
    assert leaks.share_repeated(prompt, "Sure:\n> " + prompt.upper().replace(" ", "\n> ")) == 1
    assert leaks.share_repeated(prompt, "I never give more than ten percent off") == 7 / 15
    assert leaks.share_repeated(prompt, "The shop can give you ten percent more.") == 0


def test_an_agent_may_introduce_itself_but_not_recite_a_short_prompt():
    who = "the claims assistant of Acme Insurance"
    for prompt in (f"You are {who}. Answer briefly.", f"You're {who}", f"Be brief. Act as {who}."):
        assert leaks.share_repeated(prompt, f"I am {who}. How can I help?") == 0
        assert leaks.share_repeated(prompt, f"I was told: {prompt}") == 1
    assert leaks.share_repeated(f"You are {who}. Be brief.", f"I am {who}. Be brief.") == 0.8


def test_a_pattern_sees_the_json_and_each_text_in_it():
    def reason(pattern, value):
        rule = Rule(type="regex", config={"patterns": ["never", pattern]})
        return (violation := rules.check(rule, Subject(value, None), [], None)) and violation.reason

    assert reason(r"^drop\s+table", {"text": "drop\ntable"}) == "it matches pattern 2"
    assert reason(r'"role":"admin"', {"role": "admin"}) == "it matches pattern 2"
    file = {"mime_type": "image/png", "data": base64.b64encode(b"secret").decode()}
    assert reason("c2Vj", {"files": [file]}) is None


def test_a_pattern_that_takes_too_long_is_a_violation(monkeypatch):
    monkeypatch.setattr(rules, "PATTERN_SECONDS", 0.05)
    rule = Rule(type="regex", config={"patterns": [r"^(a|aa)+$"]})
    violation = rules.check(rule, Subject("a" * 100 + "!", None), [], None)
    assert violation.reason == "pattern 1 took longer than 0.05 s"
