"""Which login the `KEYLANE_KAFKA_` settings ask for."""

import os
import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from keylane.errors import UsageError
from keylane.settings import Settings, kafka_variable, load_settings
from keylane.streams.login import msk
from keylane.streams.login.login import TokenLogin
from keylane.streams.login.tokens import Tokens

_MECHANISMS = ("sasl.mechanism", "sasl.mechanisms")
_OAUTH = "sasl.oauthbearer."

_logins: dict[frozenset[tuple[str, str]], TokenLogin] = {}
_lock = threading.Lock()


def login_for(properties: Mapping[str, str]) -> TokenLogin | None:
    """The process's one login with these properties. None if librdkafka sees to it alone."""
    if not (source := _source(properties)):
        return None
    with _lock:
        key = frozenset(properties.items())
        if key not in _logins:
            _logins[key] = _login(source, properties)
        return _logins[key]


def login_so_far(settings: Settings) -> TokenLogin | None:
    if not (_logins and settings.kafka_bootstrap_servers):
        return None
    return _logins.get(frozenset(settings.kafka_client().items()))


def missing_for_login(directory: Path) -> str | None:
    """What to install or to set for the login that this folder's settings ask for."""
    try:
        named = load_settings(directory).family("KAFKA_")
    except UsageError:  # which has no bearing on the project, and stops whatever uses the setting
        return None
    properties = {name.replace("_", "."): value for name, value in named.items()}
    if (source := _source(properties)) == "oidc":
        from keylane.streams.login.oidc import OidcIssuer

        try:
            OidcIssuer(properties)  # which asks for no token yet
        except UsageError as error:
            return str(error)
    return msk.missing_signer() if source == "msk" else None


def _source(properties: Mapping[str, str]) -> Literal["msk", "oidc", "missing"] | None:
    def word(name: str) -> str:
        return properties.get(name, "").strip().lower()

    mechanisms = {word(name).replace("-", "_") for name in _MECHANISMS}
    if "aws_msk_iam" in mechanisms:
        return "msk"
    names_issuer = any(it.startswith((f"{_OAUTH}token.", f"{_OAUTH}client.")) for it in properties)
    if names_issuer and mechanisms == {""} and word("security.protocol").startswith("sasl"):
        mechanisms = {"oauthbearer"}  # librdkafka would try Kerberos
    if (
        "oauthbearer" not in mechanisms
        or word(f"{_OAUTH}grant.type") not in ("", "client_credentials")
        or word(f"{_OAUTH}metadata.authentication.type") not in ("", "none")
        or word("enable.sasl.oauthbearer.unsecure.jwt") in ("true", "t", "1")
    ):
        return None
    if word(f"{_OAUTH}method") == "oidc" or names_issuer:
        return "oidc"
    return "msk" if word(msk.REGION) or msk.region_in(word("bootstrap.servers")) else "missing"


def _login(source: str, properties: Mapping[str, str]) -> TokenLogin:
    if source == "missing":
        raise UsageError(
            "OAUTHBEARER needs a way to get tokens. For OIDC, set "
            f"{kafka_variable(_OAUTH + 'token.endpoint.url')}, and likewise _CLIENT_ID and "
            f"_CLIENT_SECRET. For Amazon MSK, set {kafka_variable('sasl.mechanism')}=AWS_MSK_IAM."
        )
    protocol = properties.get("security.protocol", "SASL_SSL").strip().upper()
    if protocol not in ("SASL_SSL", "SASL_PLAINTEXT"):
        raise UsageError(
            f"{kafka_variable('security.protocol')} is {protocol}, which sends no token. "
            "Set it to SASL_SSL."
        )
    # librdkafka still gets the names that it may not know, so that it refuses a misspelt one.
    passed = {name: value for name, value in properties.items() if not _is_ours(name)}
    passed |= {"security.protocol": protocol, "sasl.mechanism": "OAUTHBEARER"}
    if source == "msk":
        return TokenLogin(passed, Tokens(msk.MskIssuer(properties)))
    from keylane.streams.login.oidc import OidcIssuer

    extensions = _extensions(properties.get(f"{_OAUTH}extensions", ""))
    return TokenLogin(passed, Tokens(OidcIssuer(properties), extensions))


def _is_ours(name: str) -> bool:
    return name in (*_MECHANISMS, msk.REGION, f"{_OAUTH}audience", f"{_OAUTH}method")


def _extensions(text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in text.split(",") if part.strip()]
    found = {name.strip(): value.strip() for name, _, value in pairs}
    for name, value in found.items():
        if name == "auth" or not re.fullmatch("[A-Za-z]+=[ -~]+", f"{name}={value}"):
            raise UsageError(
                f"{kafka_variable(_OAUTH + 'extensions')} takes name=value pairs between commas, "
                "with names of letters only, as in logicalCluster=lkc-1,identityPoolId=pool-1."
            )
    return found


def _forget() -> None:
    """A fork has none of the threads that may hold a lock."""
    global _lock
    _lock = threading.Lock()
    _logins.clear()


os.register_at_fork(after_in_child=_forget)
