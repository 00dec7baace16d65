import json
import os
import subprocess

import pytest
from support.nodes import KEYLANE

from keylane.lanes.ticks import tick_payload

AGENTS = {"agents/aa.yaml": "name: aa\ndescription: d\nmodel: x/y"}
KAFKA = "type: kafka\nmode: inbound\nconfig: {topic: t}\nagents: [aa]\n"


def schedule(expression="0 2 * * *", config="", more="", agents="aa"):
    text = f"type: cron\nagents: [{agents}]\nconfig:\n  schedule: {expression}\n  {config}\n{more}"
    return AGENTS | {"connectors/c.yaml": text}


def test_defaults_beside_a_kafka_connector(load):
    project = load(schedule() | {"connectors/k.yaml": KAFKA})
    [spec], [connector] = project.schedules, project.connectors
    assert (spec.name, connector.spec.name) == ("c", "k")
    assert (spec.config.timezone, spec.config.catch_up) == ("UTC", "latest")
    assert json.loads(tick_payload(spec, 7200 * 10**6).text) == {
        "trigger": "cron",
        "schedule": "0 2 * * *",
        "triggered_at": "1970-01-01T02:00:00+00:00",
    }


def test_a_payload_has_the_types_that_it_was_typed_with(load):
    config = "prompt: Sum up.\n  payload: {n: 7, f: 1.5, b: False, z: 007, q: '7', d: 2027-01-01,"
    config += " l: [&one 1, *one, ~], e: , m: {no: 'no'}}"
    [spec] = load(schedule(config=config)).schedules
    assert json.dumps([*tick_payload(spec, 0).value.values()][3:]) == json.dumps(
        ["Sum up.", 7, 1.5, False, "007", "7", "2027-01-01", [1, 1, None], None, {"no": "no"}]
    )


@pytest.mark.parametrize(
    ("files", "field", "value"),
    [
        (schedule("0  2 * *\t*  # nightly"), "schedule", "0 2 * * *"),
        (schedule("'@daily'", more="mode: inbound"), "schedule", "@daily"),
        (schedule(config="timezone: america/new york"), "timezone", "America/New_York"),
        (schedule(config="timezone:\n  payload:"), "timezone", "UTC"),
        (schedule(config="catch_up: None"), "catch_up", "none"),
        (schedule(more="catch_up: all"), "catch_up", "all"),
        (
            AGENTS | {"connectors/c.yaml": "agents: [aa]\nconfig: {schedule: 0 2 * * *}"},
            "schedule",
            "0 2 * * *",
        ),
    ],
)
def test_as_people_type_it(load, files, field, value):
    [spec] = load(files).schedules
    assert getattr(spec.config, field) == value


@pytest.mark.parametrize(
    ("files", "line", "cause"),
    [
        (schedule("*/5 1,2 * * * # often"), 4, 'starts with *: "*/5 1,2 * * *"'),
        (schedule("* * * * *"), 4, 'starts with *: "* * * * *"'),
        (schedule("@daily"), 4, 'starts with @: "@daily"'),
        (schedule("'@reboot'"), 4, "is none of @hourly"),
        (schedule("0 2 * *"), 4, "does not have five fields"),
        (schedule("every day"), 4, "does not have five fields"),
        (schedule("0 24 * * *"), 4, "the hour field takes 0-23"),
        (schedule("0 2 * * FRI-MON"), 4, "a range must go upwards"),
        (schedule("0 2 * * 5L/2"), 4, "day-of-week"),
        (schedule("0 12 * * ? *"), 4, "from Quartz"),
        (schedule("'*/90 * * * *'"), 4, "at most /60"),
        (schedule("0 0 30 2 *"), 4, "never fires"),
        (schedule("0 0 */20 * 1L"), 4, "never fires"),
        (schedule("CRON_TZ=UTC 0 2 * * *"), 4, "config.timezone"),
        (schedule("0," * 600 + "0 * * * *"), 4, "longer than 1,000"),
        (schedule(""), 4, "'config.schedule' is required"),
        (schedule(config="timezone: Berlin"), 5, "did you mean 'Europe/Berlin'?"),
        (schedule(config="timezone: Europe/Berln"), 5, "did you mean 'Europe/Berlin'?"),
        (schedule(config="timezone: UTC+2"), 5, "not the name of a time zone"),
        (schedule(config="timezone: localtime"), 5, "not the name of a time zone"),
        (schedule(config="catch_up: false"), 5, "'latest', 'all' or 'none'"),
        (schedule(config="payload: hello"), 5, "use `config.prompt`"),
        (schedule(config="payload: {dry_run: no}"), 5, "write true or false"),
        (schedule(config="payload: {n: 1e999}"), 5, "too large"),
        (schedule(config="payload: {triggered_at: x}"), 5, "each tick sets"),
        (schedule(config=f"payload: {{a: {'x' * 70_000}}}"), 5, "larger than 64 KB"),
        (schedule(config="topic: t"), 5, "unknown field 'config.topic'"),
        (schedule(more="timezone: UTC"), 6, "belongs under 'config'"),
        (schedule(more="when: input.x"), 6, "for Kafka connectors only"),
        (schedule(more="mode: outbound"), 6, "'inbound'"),
        (schedule(agents="aaa"), 2, "did you mean 'aa'?"),
        (schedule(agents="aa, aa"), 2, "listed twice"),
        (schedule(more="name: k") | {"connectors/k.yaml": KAFKA}, 6, "is taken"),
    ],
)
def test_problems(problems, files, line, cause):
    [found] = problems(files)
    assert found.startswith(f"connectors/c.yaml:{line}: ")
    assert cause in found


def test_check_shows_the_next_ticks_on_a_system_with_no_zone_data(write):
    folder = write(schedule(config="timezone: Asia/Kolkata"))
    env = os.environ | {"PYTHONTZPATH": ""}
    shown = subprocess.run([*KEYLANE, "check", folder], env=env, capture_output=True, text=True)
    assert shown.stdout.count("T02:00:00+05:30") == 3, shown.stderr
    assert "1 connector," in shown.stdout
