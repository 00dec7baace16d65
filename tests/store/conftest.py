"""A server whose databases, roles and defaults these tests may change."""

import secrets

import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from support.postgres import own_postgres

from keylane.settings import settings_from


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with own_postgres(tmp_path_factory.mktemp("postgres"), fsync="off") as server:
        yield server


@pytest.fixture
def url(server):
    """That of a new database."""
    name = f"d{secrets.token_hex(4)}"
    with psycopg.connect(server.url, autocommit=True) as db:
        db.execute(f"create database {name}")
    return make_conninfo(server.url, dbname=name)


@pytest.fixture
def admin(url):
    with psycopg.connect(url, autocommit=True) as db:
        yield db


@pytest.fixture
def at(tmp_path):
    def settings(url, environment="default", **changes):
        address = make_conninfo(url, **changes)
        variables = {"KEYLANE_DATABASE_URL": address, "KEYLANE_ENVIRONMENT": environment}
        return settings_from(variables, tmp_path)

    return settings
