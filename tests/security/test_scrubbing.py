"""What is taken for a secret, and what is not."""

import base64
import contextvars
import io
import json
import os
import subprocess
import sys
from itertools import count
from unittest.mock import patch
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keylane.errors import Unreachable
from keylane.journal.failures import MAX_MESSAGE_LENGTH, describe
from keylane.journal.logs import RunLog, Speaker, listen_to, speaker
from keylane.scrubbing import ScrubbedStream, scrub
from keylane.settings import load_settings

TOKEN = "q7Zp41xWb9Lk20Vt83NnRr"
secrets = st.text(st.characters(exclude_categories=["C", "Z"]), max_size=12).map(
    "q7Z{}x41Wb".format
)
SPELLINGS = [
    str,
    quote,
    quote_plus,
    lambda text: quote(text, safe=""),
    lambda text: repr(text)[1:-1],
    lambda text: repr(text.encode())[2:-1],
    lambda text: json.dumps(text)[1:-1],
]


@given(secrets, st.sampled_from(SPELLINGS), st.booleans())
def test_a_variables_secret_is_hidden_however_it_is_spelled(secret, spell, in_url):
    name = "CACHE_URL" if in_url else "SHOP_TOKEN"
    value = f"redis://ana:{quote(secret, safe='')}@cache/0" if in_url else secret
    with patch.dict(os.environ, {name: value}):
        assert scrub(f"refused {spell(secret)}.") == f"refused [{name}]."


@pytest.mark.parametrize(
    ("name", "value", "quoted"),
    [
        ("PGPASSWORD", "swordfish", "swordfish"),
        ("db_pass", f"{TOKEN}\n", TOKEN),
        ("STRIPE_KEY", TOKEN, TOKEN),
        ("API_KEYS", f"{TOKEN}a,{TOKEN}b", f"{TOKEN}b"),
        ("SIGNING_KEY", f"-----BEGIN KEY-----\n{TOKEN}\n-----END KEY-----", TOKEN),
        ("SLACK_WEBHOOK_URL", f"https://hooks.invalid/{TOKEN}", f"https://hooks.invalid/{TOKEN}"),
        ("SENTRY_DSN", f"https://{TOKEN}@errors.invalid/1", TOKEN),
        ("FEED_URL", f"https://feed.invalid/?page=1&api_key={TOKEN}", TOKEN),
        ("WAREHOUSE", f"host=db password={TOKEN} user=ana", TOKEN),
        ("BROKER", "amqp://ana:un/encoded1@queue", "un/encoded1"),
        ("HTTPS_PROXY", "http://ana:pw-1@proxy", base64.b64encode(b"ana:pw-1").decode()),
    ],
    ids=count(),  # pytest puts a test's name in a variable
)
def test_where_variables_keep_secrets(monkeypatch, name, value, quoted):
    monkeypatch.setenv(name, value)
    assert scrub(f"no: {quoted}!") == f"no: [{name}]!"


@pytest.mark.parametrize(
    "text",
    [
        "cannot reach redis://:{}@cache:6379/0",
        "postgresql://ana@corp:{}@db/shop",
        "host=db password={} user=ana",
        "{{'user': 'ana', 'password': '{}'}}",
        'Login(password="{}")',
    ],
)
@pytest.mark.parametrize("password", ["abc", "p@ss%2F", "postgres"])
def test_any_password_is_hidden_by_its_place(text, password):
    assert scrub(text.format(password)) == text.format("[secret]")


@pytest.mark.parametrize(
    "text", ["GET /a?X-Amz-Signature={}&b=1", "{{'Authorization': 'Bearer {}'}}", "ssh://{}@host"]
)
def test_so_is_a_token(text):
    assert scrub(text.format(TOKEN)) == text.format("[secret]")


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("API_KEY", "test", "the test failed"),
        ("POSTGRES_PASSWORD", "postgres", "is postgres at postgresql://db/shop running?"),
        ("DB_URL", "mysql://shop:shop@db/shop", "the shop is closed"),
        ("DB_PASSWORD", "customer", "no table customers"),
        ("SORT_KEY", "customer_id", "no column customer_id"),
        ("MAX_TOKENS", "10000000", "over 10000000 tokens"),
        ("TOKEN_URL", "https://id.invalid/token", "https://id.invalid/token is away"),
        ("TLS_PRIVATE_KEY", __file__, f"cannot read {__file__}"),
        ("PWD", "/home/ana/shop", "no file /home/ana/shop/a"),
        ("A", "", "password: field required. Write postgresql://user:password@host/db."),
        ("A", "", "http://shop:8080/users/ana@example.com?key=order-12345 and ssh://git@host"),
    ],
)
def test_ordinary_text_is_left_alone(monkeypatch, name, value, text):
    monkeypatch.setenv(name, value)
    assert scrub(text) == text


@given(st.lists(st.sampled_from([TOKEN, "a://", "b:", "@", " ", "password=", "'", "?token=", "["])))
def test_scrubbing_twice_changes_nothing_more(pieces):
    with patch.dict(os.environ, {"SHOP_TOKEN": TOKEN}):
        once = scrub("".join(pieces))
        assert TOKEN not in once and scrub(once) == once


def test_cutting_a_long_error_short_leaves_no_half_of_a_secret(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", TOKEN)
    assert TOKEN[:4] not in describe(OSError("x" * (MAX_MESSAGE_LENGTH - 20) + TOKEN * 2))


def test_keylanes_own_errors_hide_the_secrets_of_its_settings_file(tmp_path):
    (tmp_path / ".keylane").mkdir()
    (tmp_path / ".keylane/env").write_text("KEYLANE_KAFKA_SASL_PASSWORD=from-the-file-1\n")
    load_settings(tmp_path)
    assert str(Unreachable("not from-the-file-1")) == "not [KEYLANE_KAFKA_SASL_PASSWORD]"


def test_the_traceback_of_a_crash_is_scrubbed():
    program = """if True:
        import os
        from keylane.cli.main import app, main
        @app.command()
        def crash():
            raise OSError(os.environ["SHOP_TOKEN"])
        main()
    """
    command, env = [sys.executable, "-c", program, "crash"], os.environ | {"SHOP_TOKEN": TOKEN}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stderr.endswith("OSError: [SHOP_TOKEN]\n") and done.returncode == 1


def test_a_print_hides_the_secrets_of_the_run_whose_code_prints(tmp_path):
    listen_to(tmp_path)
    log, printed, context = RunLog("r", "a"), io.StringIO(), contextvars.Context()
    log.secrets.add("card-4242")
    context.run(speaker.set, Speaker(log))
    context.run(print, "paid with card-4242", file=ScrubbedStream(printed))
    assert printed.getvalue() == "paid with **********\n"
