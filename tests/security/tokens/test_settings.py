"""Getting tokens, and what is said when that fails. No broker is needed."""

import base64
import ctypes
import json
import re
import ssl
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs

import pytest
import trustme
from security.tokens.broker import MANUAL, documented
from security.tokens.issuer import Issuer
from support.waiting import wait_until
from typer.testing import CliRunner

from keylane.cli.main import app
from keylane.errors import KeylaneError, Unreachable, UsageError
from keylane.local.ports import LOOPBACK, free_port
from keylane.project.starter import write_starter
from keylane.settings import settings_from
from keylane.streams import clients
from keylane.streams.login import tokens
from keylane.streams.login.choice import login_for
from keylane.streams.login.msk import MskIssuer
from keylane.streams.login.oidc import AUDIENCE, CLIENT, SCOPE, SECRET, URL, OidcIssuer
from keylane.streams.login.waking import woken

NOWHERE = {"bootstrap.servers": f"{LOOPBACK}:{free_port()}"}
OAUTHBEARER = NOWHERE | {"sasl.mechanism": "OAUTHBEARER"}
OIDC = OAUTHBEARER | {URL: f"http://{LOOPBACK}:{free_port()}", CLIENT: "a", SECRET: "b"}
IAM = NOWHERE | {"sasl.mechanism": "AWS_MSK_IAM", "aws.region": "eu-west-1"}
# Only ever parsed.
MSK = documented("Amazon MSK's IAM")["KEYLANE_KAFKA_BOOTSTRAP_SERVERS"]


def settings_with(properties):
    names = {f"KEYLANE_KAFKA_{n.replace('.', '_').upper()}": v for n, v in properties.items()}
    return settings_from(names, Path())


@pytest.fixture
def issuer():
    with Issuer() as issuer:
        yield issuer


def client_of(issuer, more=None):
    return OidcIssuer({URL: issuer.url, CLIENT: "keylane", SECRET: issuer.secret} | (more or {}))


@pytest.mark.parametrize(
    ("properties", "said"),
    [
        (OAUTHBEARER, "a way to get tokens.*TOKEN_ENDPOINT_URL.*AWS_MSK_IAM"),
        (NOWHERE | {"sasl.mechanisms": "oauthbearer "}, "a way to get tokens"),
        (OAUTHBEARER | {"sasl.oauthbearer.method": "OIDC"}, "needs .*_URL and .*_ID and .*_SECRET"),
        (OIDC | {SECRET: "\n"}, "needs KEYLANE_KAFKA_SASL_OAUTHBEARER_CLIENT_SECRET"),
        (NOWHERE | {"security.protocol": "sasl_ssl", CLIENT: "a"}, "OIDC needs .*_URL and"),
        (OIDC | {URL: f"{LOOPBACK}/token"}, "_URL must start with https://"),
        (OIDC | {"security.protocol": "ssl"}, "_PROTOCOL is SSL, which sends no token"),
        (OIDC | {"https.ca.location": "/no/such.crt"}, "_CA_LOCATION: no certificate"),
        (OIDC | {"sasl.oauthbearer.extensions": "a_b=c"}, "_EXTENSIONS takes name=value"),
        (IAM | {"aws.region": ""}, "region, and the brokers' names do not show it"),
        (IAM | {"aws.region": "Ireland"}, "region, and 'Ireland' is not one"),
        (IAM | {"sasl.oauthbearer.scopes": "a"}, "_SCOPES: No such configuration property"),
    ],
)
def test_a_wrong_setting_is_named(properties, said):
    with pytest.raises(UsageError, match=said):
        clients.admin(settings_with(properties))


@pytest.mark.parametrize(
    "more",
    [
        {"sasl.mechanism": "SCRAM-SHA-512"},
        {"enable.sasl.oauthbearer.unsecure.jwt": "true"},
        {"sasl.oauthbearer.grant.type": "urn:ietf:params:oauth:grant-type:jwt-bearer"},
    ],
)
def test_other_logins_are_left_to_the_client(more):
    assert login_for(OIDC | more) is None


def test_scope_and_audience_are_asked_for_and_a_line_break_is_no_part_of_a_secret(issuer):
    token = client_of(issuer, {SCOPE: "a b", AUDIENCE: "c", SECRET: f"{issuer.secret}\n"}).issue()
    assert issuer.forms == [{"grant_type": "client_credentials", "scope": "a b", "audience": "c"}]
    assert [token.value] == issuer.issued
    assert token.value not in repr(token)


def test_extensions_go_with_the_token(issuer):
    own = {URL: issuer.url, CLIENT: "keylane", SECRET: issuer.secret}
    login = login_for(OIDC | own | {"sasl.oauthbearer.extensions": "cluster=lkc-1, pool=p=1"})
    value, _, _, extensions = login.client(
        lambda config: config["oauth_cb"](None), {"error_cb": print}
    )
    assert ([value], extensions) == (issuer.issued, {"cluster": "lkc-1", "pool": "p=1"})


def jwt_with(**claims):
    return f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.s"


@pytest.mark.parametrize(
    ("expires_in", "exp_in", "life"),
    [("3600", None, 3600), (None, 900, 900), (3600, 900, 900), (600, -60, 600), ("x", None, 300)],
)
def test_a_tokens_life_is_the_shorter_of_those_stated(issuer, expires_in, exp_in, life):
    before = time.time()
    value = jwt_with(exp=before + exp_in) if exp_in else "opaque"
    issuer.answer = 200, {"access_token": value, "expires_in": expires_in}
    assert before + life - 1 <= client_of(issuer).issue().expires_at <= time.time() + life


@pytest.mark.parametrize(
    ("answer", "kind", "said"),
    [
        ((503, b"<html>"), Unreachable, "Cannot reach the issuer.*HTTP 503"),
        ((429, {}), Unreachable, "HTTP 429"),
        ((400, {"error": "invalid_scope"}), KeylaneError, "invalid_scope.*_SCOPE and .*_AUDIENCE"),
        ((404, b"Not found"), KeylaneError, "HTTP 404. Check .*_URL"),
        ((302, b""), KeylaneError, "HTTP 302. Check .*_URL"),
        ((200, b"<html>"), KeylaneError, "holds no access_token"),
        ((200, {"access_token": "a\x01b"}), KeylaneError, "holds no access_token"),
        ((401, {"error": "bad s3cr\n" + "x" * 9999}), KeylaneError, r"bad \[secret\]\\nx+\. Check"),
    ],
)
def test_an_issuers_answer_is_explained(issuer, answer, kind, said):
    issuer.answer = answer
    with pytest.raises(KeylaneError, match=said) as failure:
        client_of(issuer, {SECRET: "s3cr"}).issue()
    assert type(failure.value) is kind
    assert len(str(failure.value)) < 500


def test_an_issuer_that_quotes_the_login_does_not_show_the_secret(issuer):
    basic = base64.b64encode(b"keylane:s3cr").decode()
    issuer.answer = 401, {"error": f"bad login in {basic}"}
    with pytest.raises(KeylaneError, match=r"bad login in \[secret\]"):
        client_of(issuer, {SECRET: "s3cr"}).issue()


@pytest.mark.parametrize("expected", ["a+b/c=", "a%2Bb%2Fc%3D"])
def test_a_secret_suits_an_issuer_that_decodes_it_and_one_that_does_not(issuer, expected):
    issuer.secret = expected
    assert [client_of(issuer, {SECRET: "a+b/c="}).issue().value] == issuer.issued


def test_a_token_that_comes_expired_is_blamed_on_a_clock(issuer):
    issuer.life = -100
    assert "clock" in client_of(issuer).issue().advice


def test_an_issuer_that_is_away_is_an_outage_and_not_blamed_on_kafka():
    with pytest.raises(Unreachable, match=f"issuer of Kafka's tokens at {OIDC[URL]}: .*refused"):
        clients.admin(settings_with(OIDC))


def test_the_issuers_certificate_is_checked(tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(LOOPBACK).configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    with Issuer(tls) as issuer:
        with pytest.raises(KeylaneError, match=r"is not trusted.*HTTPS_CA_LOCATION"):
            client_of(issuer).issue()
        assert client_of(issuer, {"https.ca.location": str(tmp_path / "ca.crt")}).issue()
        assert client_of(issuer, {"https.ca.pem": authority.cert_pem.bytes().decode()}).issue()


def test_a_token_is_renewed_at_half_its_life_and_kept_while_the_issuer_is_away(issuer, monkeypatch):
    class Clock:
        ahead = 0

        def time(self):
            return time.time() + self.ahead

    monkeypatch.setattr(tokens, "time", clock := Clock())
    shared = tokens.Tokens(client_of(issuer))
    shared.prepare()
    clock.ahead = 200
    assert [shared.offer(None)[0]] == issuer.issued

    clock.ahead, issuer.answer = 301, (503, {})
    shared.offer(None)
    wait_until(lambda: shared.failure)
    assert ([shared.offer(None)[0]], shared.lack) == (issuer.issued, None)
    clock.ahead = 601
    assert "HTTP 503" in str(shared.lack)
    assert shared.offer(None)[1] > clock.time()  # or a new client would not start

    clock.ahead, issuer.answer, issuer.life = 700, None, 6000
    wait_until(lambda: [shared.offer(None)[0]] == issuer.issued[1:])
    assert shared.lack is None


def test_a_new_clients_sleep_is_cut_short():
    def seconds_left():
        with woken():
            return ctypes.CDLL(None).sleep(10)

    wait_until(seconds_left, "a sleep to end early")


def signed_by(issuer):
    url = base64.urlsafe_b64decode(issuer.issue().value + "==").decode()
    key, _, region, *_ = parse_qs(url.partition("?")[2])["X-Amz-Credential"][0].split("/")
    return key, region


@pytest.mark.parametrize(
    ("properties", "variables", "region"),
    [
        ({"bootstrap.servers": MSK, "aws.region": "US-East-2\n"}, {}, "us-east-2"),
        ({"bootstrap.servers": f"{MSK},{MSK}"}, {"AWS_REGION": "us-east-1"}, "eu-west-1"),
        ({"bootstrap.servers": "b.c1.kafka-serverless.sa-east-1.amazonaws.com"}, {}, "sa-east-1"),
        ({"bootstrap.servers": "b.c1.kafka.cn-north-1.amazonaws.com.cn:9098"}, {}, "cn-north-1"),
        (NOWHERE, {"AWS_REGION": "us-gov-west-1", "AWS_DEFAULT_REGION": "x"}, "us-gov-west-1"),
        (NOWHERE, {"AWS_DEFAULT_REGION": "ap-south-1"}, "ap-south-1"),
    ],
)
def test_the_region_is_found(monkeypatch, properties, variables, region):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert signed_by(MskIssuer(properties)) == ("AKIDDUMMY", region)


def test_oauthbearer_on_msks_brokers_is_iam_over_tls():
    login = login_for(OAUTHBEARER | {"bootstrap.servers": MSK})
    assert login.properties["security.protocol"] == "SASL_SSL"
    assert login.client(lambda config: config["oauth_cb"](None), {"error_cb": print})[0].startswith(
        "aHR0cHM6"
    )


@pytest.fixture
def no_keys(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def test_missing_aws_credentials_are_named(no_keys):
    with pytest.raises(KeylaneError, match="needs AWS credentials, and there are none"):
        clients.admin(settings_with(IAM))


def test_a_rotated_file_of_credentials_is_read_again(no_keys, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file := tmp_path / "credentials"))
    issuer = MskIssuer(IAM)
    for key in ("FIRST", "SECOND"):
        file.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=dummy\n")
        assert signed_by(issuer)[0] == key


def test_a_service_accounts_role_keeps_its_session_name(no_keys, monkeypatch, tmp_path):
    names = []

    class Sts(BaseHTTPRequestHandler):
        def do_POST(self):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            names.extend(form["RoleSessionName"])
            soon = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 300))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                f"""<r><AssumeRoleWithWebIdentityResult><Credentials>
                <AccessKeyId>KEY{len(names)}</AccessKeyId><SecretAccessKey>s</SecretAccessKey>
                <SessionToken>t</SessionToken><Expiration>{soon}</Expiration>
                </Credentials></AssumeRoleWithWebIdentityResult></r>""".encode()
            )

    (tmp_path / "token").write_text("dummy")
    with HTTPServer((LOOPBACK, 0), Sts) as sts:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{LOOPBACK}:{sts.server_port}")
        monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::111122223333:role/keylane")
        monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        threading.Thread(target=sts.serve_forever, args=(0.01,), daemon=True).start()
        issuer = MskIssuer(IAM)
        first, second = signed_by(issuer), time.time() // 1
        wait_until(lambda: time.time() // 1 > second)  # a new session would be named after it
        assert signed_by(issuer) != first
        sts.shutdown()
    assert len(set(names)) == 1
    with pytest.raises(Unreachable, match=r"Cannot get AWS credentials.*Could not connect"):
        MskIssuer(IAM).issue()


def test_the_missing_extra_is_named_by_a_client_and_by_check(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "aws_msk_iam_sasl_signer", None)
    advice = "pip install 'keylane[msk]'"
    with pytest.raises(UsageError, match=re.escape(advice)):
        clients.admin(settings_with(IAM))
    list(write_starter(tmp_path))
    variables = {"KEYLANE_KAFKA_SASL_MECHANISM": "aws_msk_iam"}
    done = CliRunner().invoke(app, ["check", str(tmp_path), "--json"], env=variables)
    assert advice in str(done.exception)
    assert advice in json.loads(done.stdout)["cause"]


def test_check_names_a_missing_secret_and_asks_for_no_token(tmp_path):
    list(write_starter(tmp_path))
    prefix = "KEYLANE_KAFKA_SASL_OAUTHBEARER_"
    variables = {
        "KEYLANE_KAFKA_SASL_MECHANISM": "OAUTHBEARER",
        f"{prefix}TOKEN_ENDPOINT_URL": f"http://{LOOPBACK}:{free_port()}/token",
        f"{prefix}CLIENT_ID": "keylane",
    }
    done = CliRunner().invoke(app, ["check", str(tmp_path), "--json"], env=variables)
    assert f"needs {prefix}CLIENT_SECRET" in str(done.exception)
    assert json.loads(done.stdout)["level"] == "error"
    variables[f"{prefix}CLIENT_SECRET"] = "a-client-secret"
    assert CliRunner().invoke(app, ["check", str(tmp_path)], env=variables).exit_code == 0


def test_the_policy_allows_what_the_acls_do():
    acls = Path(__file__).parents[3].joinpath("docs/security.md").read_text().replace("\\\n", "")
    actions = {
        "topic": {
            "Read": "ReadData",
            "Write": "WriteData",
            "Delete": "DeleteTopic",
            "DescribeConfigs": "DescribeTopicDynamicConfiguration",
            None: "DescribeTopic",
        },
        "group": {"Read": "AlterGroup", None: "DescribeGroup"},
        "transactional-id": {"Write": "AlterTransactionalId", None: "DescribeTransactionalId"},
    }
    implied = {"cluster/shop/*": {"Connect", "WriteDataIdempotently"}}
    for kind, name, rest in re.findall(r"^allow --(\S+) (\S+)(.*)", acls, re.MULTILINE):
        operations = [None, *re.findall(r"--operation (\w+)", rest)]
        resource = f"{kind}/shop/*/{name}{'*' * ('prefixed' in rest)}"
        implied[resource] = {actions[kind][operation] for operation in operations}
    policy = json.loads(re.search(r"```json\n(.*?)```", MANUAL, re.DOTALL)[1])
    assert implied == {
        each["Resource"].rpartition(":")[2]: {name.partition(":")[2] for name in each["Action"]}
        for each in policy["Statement"]
    }
