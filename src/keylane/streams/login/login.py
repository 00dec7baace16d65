"""Makes Kafka clients that log in with a token, and knows why they cannot."""

import atexit
import gc
import re
from collections.abc import Callable
from typing import Any, TypeVar

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient

from keylane.errors import KeylaneError
from keylane.streams.login.tokens import Token, Tokens
from keylane.streams.login.waking import woken

Client = TypeVar("Client")

_TRIAL_TIMEOUTS = (0.1, 0.25, 0.5, 1.0, 2.0)
# A broker that goes down during a login gets the same words, with a cause of the client's own.
_REFUSAL = re.compile(r"SASL authentication error: (?!.*Local: )(.*?)(?: \(after \d+ms.*)?$")


def _free_clients() -> None:
    """One that outlived Python would still ask for tokens, and that crashes the process."""
    gc.unfreeze()
    gc.collect()


class TokenLogin:
    def __init__(self, properties: dict[str, str], tokens: Tokens) -> None:
        self.properties = properties  # the user's, as librdkafka takes them
        self._tokens = tokens
        self._has_worked = False
        self._refusal: tuple[Token, str] | None = None
        atexit.register(_free_clients)

    def client(self, kind: Callable[[dict[str, Any]], Client], config: dict[str, Any]) -> Client:
        report = config["error_cb"]
        callbacks = {
            "oauth_cb": self._tokens.offer,
            "error_cb": lambda error: report(self._heard(error)),
        }
        self._tokens.prepare()
        with woken():
            return kind(config | callbacks)

    def _heard(self, error: KafkaError) -> KafkaError:
        """The error, with what to check if it is a refusal."""
        token = self._tokens.token
        if not (token and (found := _REFUSAL.search(error.str()))) or self._tokens.lack:
            return error
        self._refusal = token, found[1]
        self._tokens.replace_soon()
        return KafkaError(error.code(), f"{error.str()}. {token.advice.removesuffix('.')}")

    def trouble(self) -> KeylaneError | None:
        """What is known to keep clients from logging in. Their own requests only time out."""
        if lack := self._tokens.lack:
            return type(lack)(str(lack))
        if self._refusal and self._refusal[0] is self._tokens.token:
            token, cause = self._refusal
            servers = self.properties["bootstrap.servers"]
            return KeylaneError(f"Kafka at {servers} refuses the token: {cause}. {token.advice}")
        return None

    def try_first(self, common: dict[str, Any], topic: str) -> KeylaneError | None:
        """The trouble with logging in, until that has worked. Later trouble is an outage."""
        if self._has_worked:
            return None
        self._tokens.prepare()
        if not self._tokens.lack:
            self._try(common, topic)
        return self.trouble()

    def _try(self, common: dict[str, Any], topic: str) -> None:
        errors: list[KafkaError] = []
        self._refusal = None
        admin = self.client(AdminClient, common | self.properties | {"error_cb": errors.append})
        for timeout in _TRIAL_TIMEOUTS:
            try:
                admin.list_topics(topic, timeout=timeout)
                self._has_worked = True
            except KafkaException:
                admin.poll(0)
            if self._has_worked or errors:
                break
