"""Which of PostgreSQL's errors pass by themselves, and whose fault the others are."""

import re

import psycopg
from psycopg import pq

# SQL states, and whole classes of them. The same statement may succeed later.
TRANSIENT = (
    "08",  # the connection failed; also every error of PgBouncer's own
    "25006",  # the server is read-only, as after a failover
    "25P03",  # idle_in_transaction_session_timeout
    "25P04",  # transaction_timeout, from PostgreSQL 17
    "40",  # a deadlock or a serialization failure
    "53",  # out of disk, memory or connections
    "55006",  # the object is in use
    "55P03",  # lock_timeout
    "57",  # cancelled, timed out, shutting down or starting
    "58",  # the server's own files or system failed
)
# The database is not as Keylane left it, so every run would meet the same error.
MISCONFIGURED = (
    "0A",  # not supported
    "26",  # a prepared statement is gone, as behind a transaction pooler
    "3F",  # the schema is gone
    "42",  # a table, a function or a privilege is gone
    "55000",  # a table is in the wrong state, as when a publication needs a key
)

# libpq gives a failed login no SQL state, so there is only its text to go by.
_SERVER_ANSWERED = re.compile(r"failed: [^:\n]+:  ")
_BUSY = re.compile(
    "the database system is|too many (clients|connections)|connection slots|out of .*memory"
    "|not currently accepting|terminating connection|timeout|no more connections|try again"
    "|cannot connect|is disabled|shutting down|server conn crashed|DNS lookup"
)
_CLIENT_REFUSES = re.compile(
    "no password supplied|certificate|private key|does not support SSL|channel binding"
    "|authentication method|invalid (integer|port|.* value)|bad value for"
)


def transient(error: psycopg.Error) -> bool:
    if error.sqlstate:
        return error.sqlstate.startswith(TRANSIENT)
    return isinstance(error, psycopg.OperationalError | psycopg.InterfaceError)


def misconfigured(error: psycopg.Error) -> bool:
    return (error.sqlstate or "").startswith(MISCONFIGURED)


def login_refused(error: psycopg.Error, address: str) -> bool:
    """Whether connecting failed for a reason that waiting will not cure."""
    text = str(error)
    if error.sqlstate or _BUSY.search(text):
        return False
    if _CLIENT_REFUSES.search(text):
        return True
    # The ping tells a server that is starting from one that refuses, in whatever language.
    return bool(_SERVER_ANSWERED.search(text)) and pq.PGconn.ping(address.encode()) == pq.Ping.OK
