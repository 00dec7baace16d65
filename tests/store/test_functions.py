"""The SQL routines: what `functions/` must hold, and when a node installs it."""

import re
from hashlib import sha256

import psycopg
import pytest
from support.backups import dump, restore
from support.postgres import install_migrations

from keylane.store import migrate as migrating
from keylane.store.database import connect, scalar
from keylane.store.migrate import FUNCTIONS_REVISION, migrate, migrations, scripts

# Add a line for each new revision or migration. Never change one: databases have what it names.
REVISIONS = {
    1: "00fac616b8d64fd2",
    2: "a0c0f63256071a25",
    3: "5f453b998fe08f8b",
    4: "0d48db733ee27d3e",
    5: "dbc1beac9a46537d",
    6: "f2220fc47095eee5",
    7: "2f0e29200474b5c7",
    8: "f4febee22612fa0d",
    9: "817a23b879042173",
}
MIGRATIONS = {
    1: "94c2777a46130d2e",
    2: "ce471058c51fd10d",
    3: "ef6a3b0e8e7b2ae0",
    4: "756a91c61d0a6d42",
    5: "3b2f9a99b16cb95a",
    6: "b490b932d8927d21",
    7: "9a22d4db4040dd29",
    8: "419b80cbbd005be1",
    9: "e08229a21dfb831c",
    10: "3739d6b24b6023af",
    11: "f3fd72e0deb86f38",
    12: "927f48ce1e7c5c8f",
    13: "52bd992fcc2c4d93",
    14: "45fb9943c67294cd",
    15: "04047dc9f4a8eb6e",
    16: "3e5185045a853cb0",
    17: "1b4df144a1227a68",
    18: "152f818063d92a60",
    19: "1a99fad442c9e0a7",
    20: "86fc791f7beed67c",
    21: "d73fdae0ba65245b",
    22: "f2bfad67f01dcb27",
    23: "93cb3c6bb4d7d7af",
    24: "01853007df0978cf",
    25: "85002d3763ddd23d",
    26: "ef7d4feb91d20925",
    27: "0d0f55b4becdc5c9",
    28: "a94663f1ba9cf5d9",
    29: "d5c14bee17013621",
    30: "3ac92aea17a16e04",
    31: "c7fa0e4c0480f9de",
    32: "ac2c4240cbf320d5",
    33: "327a164648dd0c28",
}
LAST_WITH_ROUTINES = 13
ONLY_FOR_MIGRATIONS = {"pin_plans"}

ROUTINES = """
    select proname, pg_get_function_arguments(oid), pg_get_function_result(oid), provolatile,
        proisstrict, proparallel, prosecdef, prolang, proconfig
    from pg_proc where pronamespace = current_schema()::regnamespace
"""
WRITTEN_BY = """
    select array_agg(xmin::text order by oid) from pg_proc
    where pronamespace = current_schema()::regnamespace
"""


def digest(*texts):
    return sha256(b"".join(texts)).hexdigest()[:16]


def defined():
    text = b"".join(scripts("functions").values()).decode()
    return re.findall(r"^create or replace (?:function|procedure) (\w+)", text, re.MULTILINE)


def ask(settings, query):
    with connect(settings) as db:
        return scalar(db, query)


def routines(settings):
    with connect(settings) as db:
        return db.execute(ROUTINES).fetchall()


@pytest.fixture
def release(monkeypatch):
    """Makes this process a node of another revision, which `installed()` gives in SQL."""
    landed = migrations()

    def become(revision, later_migrations=None):
        marker = b"create or replace function installed() returns int language sql as 'select %d'"
        functions = scripts("functions") | {"z": marker % revision}
        monkeypatch.setattr(migrating, "FUNCTIONS_REVISION", revision)
        monkeypatch.setattr(migrating, "scripts", lambda folder: functions)
        monkeypatch.setattr(migrating, "migrations", lambda: landed | (later_migrations or {}))

    return become


def test_an_edit_of_the_functions_comes_with_a_higher_revision():
    assert max(REVISIONS) == FUNCTIONS_REVISION
    assert digest(*scripts("functions").values()) == REVISIONS[FUNCTIONS_REVISION], (
        "functions/ has changed. Raise FUNCTIONS_REVISION, and add its digest to REVISIONS."
    )


def test_no_migration_is_edited():
    assert {number: digest(script) for number, script in migrations().items()} == MIGRATIONS


def test_later_migrations_change_no_routine():
    change = re.compile(rb"\b(create|replace|alter)\s+(function|procedure|routine)|pin_plans", re.I)
    found = [number for number, script in migrations().items() if change.search(script)]
    assert max(found) <= LAST_WITH_ROUTINES, "Routines belong in store/functions/."


def test_every_routine_is_defined_once_in_functions(settings):
    migrate(settings)
    assert sorted(row[0] for row in routines(settings)) == sorted(
        [*defined(), *ONLY_FOR_MIGRATIONS]
    )


@pytest.mark.parametrize("start", [0, 7, LAST_WITH_ROUTINES])
def test_routines_keep_the_signatures_and_settings_that_earlier_nodes_rely_on(url, at, start):
    earlier, upgraded = at(url, "earlier"), at(url, "upgraded")
    install_migrations(earlier, LAST_WITH_ROUTINES)
    install_migrations(upgraded, start)
    migrate(upgraded)
    now = routines(upgraded)
    assert [routine for routine in routines(earlier) if routine not in now] == []
    claim = ask(upgraded, "select prosrc from pg_proc where oid = 'claim'::regproc")
    assert claim.encode() in scripts("functions")["claims.sql"]
    # What a node from before `functions/` compares with the migrations that it knows.
    assert ask(upgraded, "select max(version) from migrations") == max(migrations())


def test_a_start_with_nothing_to_do_writes_nothing_and_waits_for_no_claim(settings):
    migrate(settings)
    before = ask(settings, WRITTEN_BY)
    with connect(settings) as worker, worker.transaction():
        worker.execute("select lock_scheduling()")
        migrate(settings)
        worker.execute("select")  # an idle transaction that was ended would have freed the lock
    assert ask(settings, WRITTEN_BY) == before


def test_only_a_higher_revision_is_installed(settings, release):
    for revision, expected in [(2, 2), (1, 2), (5, 5), (3, 5), (6, 6)]:
        release(revision)
        migrate(settings)
        assert ask(settings, "select installed()") == expected


def test_functions_are_installed_after_a_migration_unless_newer_ones_are_there(settings, release):
    release(2)
    migrate(settings)
    release(2, {9000: b"drop function installed"})
    migrate(settings)
    assert ask(settings, "select installed()") == 2
    release(1, {9001: b"alter table live add later integer"})
    migrate(settings)
    assert ask(settings, "select array[installed(), max(version)] from migrations") == [2, 9001]


@pytest.mark.parametrize(("slow", "quick"), [(2, 3), (3, 2), (2, 2)])
def test_of_nodes_that_start_together_the_higher_revision_wins(
    settings, release, monkeypatch, slow, quick
):
    release(1)
    migrate(settings)
    upgrade = migrating._upgrade

    def overtaken(*arguments):
        message = upgrade(*arguments)
        monkeypatch.setattr(migrating, "_upgrade", upgrade)
        release(quick)
        migrate(settings)
        release(slow)
        return message

    release(slow)
    monkeypatch.setattr(migrating, "_upgrade", overtaken)
    migrate(settings)
    assert ask(settings, "select installed()") == max(slow, quick)


def test_a_function_that_is_refused_undoes_the_migrations_before_it(settings, release):
    migrate(settings)
    before = ask(settings, "select array_agg(version order by version) from migrations")
    release(FUNCTIONS_REVISION + 1, {9000: b"alter table live add later integer"})
    migrating.scripts("functions")["z"] = b"create or replace function broken("
    with pytest.raises(psycopg.Error, match="syntax error"):
        migrate(settings)
    assert ask(settings, "select array_agg(version order by version) from migrations") == before


def test_a_dump_restores_the_revision_with_its_functions(system, release, tmp_path):
    release(2)
    migrate(system.settings)
    backup = dump(system, tmp_path / "dump")
    release(3)
    migrate(system.settings)
    restore(system, backup, in_place=True)
    for revision, expected in [(1, 2), (3, 3)]:
        release(revision)
        migrate(system.settings)
        assert ask(system.settings, "select installed()") == expected
