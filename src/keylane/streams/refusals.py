"""Tells what Kafka refuses for good from an outage, which is waited out."""

import re
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from confluent_kafka import KafkaError, KafkaException

from keylane.errors import KeylaneError
from keylane.settings import PREFIX, Settings
from keylane.streams import clients

# TLS 1.3 reports a refused client certificate after the handshake, as a broken connection.
_BAD_CERTIFICATE = re.compile(r"certificate verify failed|alert (\w+ )?certificate|unknown ca")
_DENIALS = (KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.CLUSTER_AUTHORIZATION_FAILED)
_BAD_SETTINGS = (KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG, KafkaError.INVALID_REQUEST)
_BAD_RECORD = (
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
)
# A cluster answers these while its brokers are starting, or while it is busy.
_TRANSIENT = (
    KafkaError.REQUEST_TIMED_OUT,
    KafkaError.NOT_CONTROLLER,
    KafkaError.BROKER_NOT_AVAILABLE,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.INVALID_REPLICATION_FACTOR,
    KafkaError.THROTTLING_QUOTA_EXCEEDED,
)


def refusal_in(answer: Future[Any]) -> KafkaError | None:
    """Wait for an answer. A failure that may pass, as any of the client's own may, is raised."""
    try:
        answer.result()
    except KafkaException as failure:
        error: KafkaError = failure.args[0]
        if error.code() < KafkaError.UNKNOWN or error.code() in _TRANSIENT:
            raise
        return error
    return None


def is_rejection(error: KafkaError) -> bool:
    """Whether it is about what was written. Errors about the topic are waited out."""
    return error.code() in _BAD_RECORD


def is_about_settings(error: KafkaError) -> bool:
    return error.code() in _BAD_SETTINGS


def is_about_credentials(error: KafkaError) -> bool:
    if error.code() == KafkaError._AUTHENTICATION:
        # A broker that goes down during a login gets the same code, with one of the client's own.
        return not re.search(r"Local: (Broker|Timed out)|Disconnected", error.str())
    return bool(_BAD_CERTIFICATE.search(error.str()))


def explain(settings: Settings, failure: KafkaError, heard: Sequence[KafkaError]) -> KeylaneError:
    """A request only times out. The reason is among the errors that the client's callback got."""
    if failure.code() in _DENIALS:
        return KeylaneError(
            f"Kafka denies access to the topics {settings.topic('*')}: {failure.str()}"
        )
    if failure.code() >= KafkaError.UNKNOWN:  # a broker's own answer
        return clients.unreachable(settings, failure.str())
    if refusal := next(filter(is_about_credentials, heard), None):
        return KeylaneError(
            f"Cannot log in to Kafka at {settings.kafka_bootstrap_servers}: {refusal.str()}. "
            f"Check the {PREFIX}KAFKA_ settings."
        )
    causes = [error for error in heard if error.code() != KafkaError._ALL_BROKERS_DOWN]
    return clients.unreachable(settings, (causes or [failure])[-1].str())
