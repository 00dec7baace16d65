"""A real broker with two OAUTHBEARER listeners: Kafka's own for OIDC, and one in MSK's place."""

import os
import re
import subprocess
from pathlib import Path

import trustme
from cryptography.hazmat.primitives import serialization
from security.tokens.issuer import AUDIENCE

from keylane.local.files import cache_folder
from keylane.local.jars import kafka_jars
from keylane.local.kafka import Kafka
from keylane.local.ports import LOOPBACK, free_port
from keylane.local.programs import FETCHED_JAVA, _from_conda_forge, find_java

MANUAL = Path(__file__).parents[3].joinpath("docs/kafka-tokens.md").read_text()
REGION = "eu-west-1"
# No provider of credentials is left that would ask another machine.
AWS = {
    **dict.fromkeys(name for name in os.environ if name.startswith("AWS_")),
    "AWS_ACCESS_KEY_ID": "AKIDDUMMY",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret-0123456789",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
}
_PACKAGE = "org.apache.kafka.common.security.oauthbearer"
_MODULE = f'{_PACKAGE}.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker"'


def documented(heading):
    block = re.search(rf"## {heading}\n.*?```sh\n(.*?)```", MANUAL, re.DOTALL)[1]
    return dict(re.findall(r"^(KEYLANE_\w+)=(\S+)$", block, re.MULTILINE))


class TokenBroker(Kafka):
    """Tests read and write over `bootstrap`, which asks for no login."""

    def __init__(self, folder, issuer):
        self._issuer, self._keys = issuer, f"{issuer.url}/keys"
        self._oidc, self._iam = (f"{LOOPBACK}:{free_port()}" for _ in range(2))
        self._files = folder
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.crt")
        (folder / "broker.pem").write_bytes(_keystore(authority.issue_cert(LOOPBACK)))
        oidc, iam = "listener.name.oidc.oauthbearer", "listener.name.iam.oauthbearer"
        secret = AWS["AWS_SECRET_ACCESS_KEY"]
        properties = {
            "listener.security.protocol.map": (
                "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,OIDC:SASL_SSL,IAM:SASL_SSL"
            ),
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": folder / "broker.pem",
            "sasl.enabled.mechanisms": "OAUTHBEARER",
            # With any limit, a connection must also log in again before its token expires.
            "connections.max.reauth.ms": 3_600_000,
            "sasl.oauthbearer.jwks.endpoint.url": self._keys,
            "sasl.oauthbearer.expected.audience": AUDIENCE,
            "sasl.oauthbearer.expected.issuer": issuer.url,
            "sasl.oauthbearer.clock.skew.seconds": 0,
            f"{oidc}.sasl.jaas.config": f"{_MODULE};",
            f"{oidc}.sasl.server.callback.handler.class": (
                f"{_PACKAGE}.OAuthBearerValidatorCallbackHandler"
            ),
            f"{iam}.sasl.jaas.config": f'{_MODULE} region="{REGION}" secret="{secret}";',
            f"{iam}.sasl.server.callback.handler.class": "IamValidator",
        }
        super().__init__(folder / "kafka", properties=properties)
        self.properties["listeners"] += f",OIDC://{self._oidc},IAM://{self._iam}"
        [library] = (jar for jar in kafka_jars() if "kafka-clients" in jar.name)
        source = Path(__file__).with_name("IamValidator.java")
        javac = find_java().resolve().with_name("javac")
        if not javac.exists():
            javac = _from_conda_forge("openjdk", FETCHED_JAVA, cache_folder()) / "bin/javac"
        subprocess.run([javac, "-cp", library, "-d", folder / "classes", source], check=True)

    def _spawn(self, command, **options):
        at = command.index("-cp")
        allowed = f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={self._keys}"
        classes = f"{command[at + 1]}{os.pathsep}{self._files / 'classes'}"
        command = [*command[:at], allowed, "-cp", classes, *command[at + 2 :]]
        return super()._spawn(command, **options)

    @property
    def oidc(self):
        return documented("OIDC") | {
            "KEYLANE_KAFKA_BOOTSTRAP_SERVERS": self._oidc,
            "KEYLANE_KAFKA_SSL_CA_LOCATION": str(self._files / "ca.crt"),
            "KEYLANE_KAFKA_SASL_OAUTHBEARER_TOKEN_ENDPOINT_URL": f"{self._issuer.url}/token",
            "KEYLANE_KAFKA_SASL_OAUTHBEARER_CLIENT_SECRET": self._issuer.secret,
        }

    @property
    def iam(self):
        return documented("Amazon MSK's IAM") | {
            "KEYLANE_KAFKA_BOOTSTRAP_SERVERS": self._iam,
            "KEYLANE_KAFKA_SSL_CA_LOCATION": str(self._files / "ca.crt"),
            "KEYLANE_KAFKA_AWS_REGION": REGION,
        }


def _keystore(certificate):
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    pkcs8 = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return pkcs8 + certificate.cert_chain_pems[0].bytes()
