"""Which topics a project may name."""

import re

NAME = r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}"
_OWN_TOPIC = re.compile(
    r"keylane\.[^.]+\.(events|commands|dispatch|lanes|results|dead-letters|health|verdicts"
    r"|evidence|positions|replays)"
    r"|__(consumer_offsets|transaction_state|cluster_metadata|share_group_state)"
)


def topic_fault(topic: str) -> str | None:
    if not re.fullmatch(NAME, topic):
        return f"{topic[:300]!r} is not a topic name of up to 249 letters, digits, . _ or -"
    if _OWN_TOPIC.fullmatch(topic):
        return f"{topic} is Keylane's or Kafka's own topic; name one of yours"
    return None
