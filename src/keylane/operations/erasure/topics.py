"""What must wait for a topic, and until when, by the topics' own settings."""

from collections.abc import Mapping

from keylane.clock import SECOND, to_datetime
from keylane.messages.erasure import TopicWait
from keylane.settings import Settings
from keylane.streams import topics

# A broker looks for expired segments every five minutes, and deletes their files a minute later.
BROKER_DELAY = 600 * SECOND
TRIM_DELAY = 60 * SECOND  # Keylane removes what it has handled twice a minute
_NEVER = 100 * 365 * 86400 * 1000  # milliseconds

_HOLDS = {
    "results": "outputs, errors and Kafka keys",
    "dead-letters": "events that became no run",
    "health": "the evidence of checks and effects",
    "events": "sent and replayed events",
    "commands": "events and results",
    "dispatch": "events",
    "lanes": "the keys of coalesced runs",
    "evidence": "the evidence of checks and effects",
    "verdicts": "the evidence of checks and effects",
}


def topic_waits(settings: Settings, at: int) -> list[TopicWait]:
    with topics.connected(settings) as client:
        configs = topics.own_configs(client, settings)
    return [wait_for(settings, name, configs[settings.topic(name)], at) for name in _HOLDS]


def wait_for(settings: Settings, name: str, config: Mapping[str, str], at: int) -> TopicWait:
    """For a record that is written `at`. Kafka removes only whole, closed segments."""
    compacted = config["cleanup.policy"] == "compact"
    setting = "max.compaction.lag.ms" if compacted else "retention.ms"
    kept, segment = (int(config.get(each) or -1) for each in (setting, "segment.ms"))
    span: int | None
    if name in topics.INTERNAL_INPUTS:
        span, note = TRIM_DELAY, "if it has been handled by then"
    elif name == "dispatch":
        span = int(settings.retention_days * 86400 * SECOND) + TRIM_DELAY
        note = "sooner, once no older run is open"
    elif 0 <= kept < _NEVER:
        span = (kept + max(0, min(segment, kept if compacted else _NEVER))) * 1000 + BROKER_DELAY
        note = (
            "by compaction, if the topic is still written to" if compacted else "by its retention"
        )
    elif name == "dead-letters":
        span, note = None, "it has no expiry: run `keylane dead-letters expire`"
    else:
        span, note = None, f"it has no {'deadline' if compacted else 'expiry'}: set its {setting}"
    until = None if span is None else to_datetime(at + span).replace(microsecond=0)
    return TopicWait(settings.topic(name), _HOLDS[name], until, note)
