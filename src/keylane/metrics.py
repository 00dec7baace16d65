"""Every metric, in one list. No label ever holds a key, a run id or anything from a payload."""

from contextlib import suppress

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

# Every role
READY = Gauge("keylane_ready", "1 while a service of a role can do its work.", ["role", "service"])

# Router
EVENTS = Counter("keylane_events", "Events read, by what became of them.", ["agent", "outcome"])
DEAD_LETTERS = Counter("keylane_dead_letters", "Records set aside as unusable.", ["role"])
OUTBOUND_RESULTS = Counter(
    "keylane_outbound_results", "Results for a topic, by what became of them.", ["topic", "outcome"]
)
OPEN_DEAD_LETTERS = Gauge("keylane_open_dead_letters", "Those neither replayed nor dismissed.")
LOST_RECORDS = Counter("keylane_lost_records", "Records that expired unread.", ["topic"])
CONSUMER_LAG = Gauge("keylane_consumer_lag", "Records not yet handled.", ["role", "topic"])
WAITING_PARTITIONS = Gauge(
    "keylane_waiting_partitions", "Those that wait for a registry or a codec.", ["role", "topic"]
)
CONNECTOR_WARNINGS = Gauge(
    "keylane_connector_warnings", "Paths that find nothing, and waits.", ["connector", "kind"]
)
TOPIC_BLOCKED = Gauge(
    "keylane_topic_blocked", "1 while a topic takes no records.", ["role", "topic"]
)

# Scheduler
RUNS = Counter("keylane_runs", "Runs that ended, by outcome.", ["agent", "outcome"])
EXPIRED_SIGNALS = Counter("keylane_expired_signals", "Signals that no run took.", ["agent"])

# Worker
KEPT_SIGNALS = Gauge("keylane_kept_signals", "Signals that no run has taken yet.", ["agent"])
QUEUED_RUNS = Gauge("keylane_queued_runs", "Runs that have not started.", ["agent"])
LIMITED_RUNS = Gauge(
    "keylane_limited_runs", "Queued runs that a debounce or a limit holds back.", ["agent", "cause"]
)
OLDEST_WAIT = Gauge(
    "keylane_oldest_wait_seconds", "The longest wait to start that no limit explains.", ["agent"]
)
SUSPENDED_RUNS = Gauge("keylane_suspended_runs", "Started runs that hold no slot.", ["agent"])
OPEN_CHILDREN = Gauge(
    "keylane_open_children", "Children that are awaited, or delayed.", ["agent", "state"]
)
REFUSED_CHILDREN = Counter(
    "keylane_refused_children", "Waits for a child that were refused, as in a cycle.", ["agent"]
)
QUARANTINED_RUNS = Gauge("keylane_quarantined_runs", "Runs in quarantine.", ["agent"])
ERASING_RUNS = Gauge("keylane_erasing_runs", "Runs that an erasure has yet to remove.")
WORKERS = Gauge("keylane_workers", "Live workers that have the agent.", ["agent"])
SLOTS = Gauge("keylane_slots", "The agent's max_concurrent_runs.", ["agent"])
SLOTS_USED = Gauge("keylane_slots_used", "Executing runs, over all workers.", ["agent"])
RUN_DURATION = Histogram(
    "keylane_run_duration_seconds",
    "Time from a run's start to its end.",
    ["agent"],
    buckets=(0.01, 0.1, 0.5, 1, 5, 15, 60, 300, 1800, 7200, 86400),
)
OLDEST_TRANSACTION = Gauge(
    "keylane_oldest_transaction_seconds", "Age of the oldest transaction that holds back vacuum."
)
ABANDONED_THREADS = Gauge(
    "keylane_abandoned_threads", "Threads still in a call whose run has stopped waiting for it."
)
LOST_PROCESSES = Counter(
    "keylane_lost_processes", "Processes for user code that died or froze.", ["process"]
)
DROPPED_SPANS = Counter("keylane_dropped_spans", "Spans that did not reach the collector.")
TOKENS = Counter("keylane_tokens", "Model tokens used.", ["agent", "direction"])
CACHED_TOKENS = Counter("keylane_cached_tokens", "Input tokens read from a cache.", ["agent"])
COST = Counter("keylane_cost_dollars", "The price of model requests.", ["agent", "model"])
UNPRICED_REQUESTS = Counter(
    "keylane_unpriced_requests", "Model requests whose price is not known.", ["agent", "model"]
)
RATE_LIMIT_WAITS = Counter(
    "keylane_rate_limit_waits", "Waits for a tool's or a provider's limit.", ["agent", "limit"]
)
RATE_LIMIT_WAITING = Gauge(
    "keylane_rate_limit_waiting", "Calls that wait for a tool's or a provider's limit.", ["limit"]
)
PROVIDER_PAUSES = Counter(
    "keylane_provider_pauses", "Replies of 429 with a Retry-After.", ["limit"]
)
DEFERRED_CALLS = Counter(
    "keylane_deferred_calls", "Calls that an approval has put off.", ["agent", "outcome"]
)
OPEN_APPROVALS = Gauge("keylane_open_approvals", "Approvals that await a decision.", ["agent"])
STATE_SIZE = Histogram(
    "keylane_state_bytes",
    "The size of each changed state that a run stores.",
    ["agent"],
    buckets=(1024, 8192, 65536, 131072, 229376),
)
STATE_REFUSALS = Counter(
    "keylane_state_refusals", "Runs that failed because their state could not be kept.", ["agent"]
)
GUARDRAILS = Counter(
    "keylane_guardrails",
    "Checks by guardrails, by what they found.",
    ["agent", "direction", "rule", "outcome"],
)
TICKS = Counter(
    "keylane_ticks", "Ticks of schedules, sent or skipped.", ["connector", "agent", "outcome"]
)
TICK_OVERDUE = Gauge(
    "keylane_tick_overdue_seconds", "Age of the oldest overdue tick, or 0.", ["connector", "agent"]
)
NEXT_TICK = Gauge(
    "keylane_next_tick_timestamp_seconds", "When a schedule is due next.", ["connector", "agent"]
)

# Health
VERDICTS = Gauge("keylane_verdicts", "Runs with each verdict now.", ["verdict"])


def forget_topic(role: str, topic: str) -> None:
    """The role no longer measures it, and its last figures would pass for current ones."""
    for gauge in (CONSUMER_LAG, WAITING_PARTITIONS):
        with suppress(KeyError):
            gauge.remove(role, topic)
