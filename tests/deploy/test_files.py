"""The files in deploy/, as far as they can be checked without a container engine."""

import json
import os
import re
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from deploy.cluster.kubelet import service_links
from prometheus_client.metrics import MetricWrapperBase

from keylane import metrics
from keylane.cli.run import EXIT_SECONDS
from keylane.node import HANDOVER_SECONDS
from keylane.settings import Settings, load_settings, settings_from

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
[GROUP] = yaml.safe_load((DEPLOY / "prometheus/rules.yml").read_text())["groups"]
PANELS = json.loads((DEPLOY / "grafana/keylane.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
LONGEST_STOP = Settings.model_fields["grace_seconds"].default + 3 * HANDOVER_SECONDS + EXIT_SECONDS


def labels_by_series():
    suffixes = {"counter": ["_total"], "gauge": [""], "histogram": ["_bucket", "_sum", "_count"]}
    return {
        family.name + suffix: {*metric._labelnames, "environment", "instance", "le"}
        for metric in vars(metrics).values()
        if isinstance(metric, MetricWrapperBase)
        for family in metric.describe()
        for suffix in suffixes[family.type]
    }


@pytest.mark.parametrize("query", QUERIES + [rule["expr"] for rule in GROUP["rules"]])
def test_queries_name_only_metrics_and_labels_that_exist(query):
    known = labels_by_series() | {"up": {"job", "environment"}}
    series = re.findall(r"\b(keylane_\w+|up)\b(?:\{(.*?)\})?", query)
    grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
    assert series
    for name, selector in series:
        assert set(re.findall(r"(\w+)=", selector)) <= known[name]
        assert name == "up" or grouped <= known[name]


def test_the_dashboards_queries_parse(run, tmp_path):
    queries = [query.replace("$__rate_interval", "1m") for query in QUERIES]
    rules = [{"record": f"panel{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(yaml.dump({"groups": [{"name": "g", "rules": rules}]}))
    run("promtool", "check", "rules", tmp_path / "rules.yml")


def test_every_alert_fires_when_it_should_and_has_advice(run):
    run("promtool", "check", "config", "deploy/prometheus/prometheus.yml")
    run("promtool", "test", "rules", "tests/deploy/rules_test.yml")
    alerts = {rule["alert"] for rule in GROUP["rules"] if "alert" in rule}
    for naming in ("tests/deploy/rules_test.yml", "docs/operations.md"):
        assert set(re.findall(r"Keylane[A-Z]\w+", (ROOT / naming).read_text())) == alerts


def test_the_compose_file_is_valid_and_closed_by_default(run, tmp_path):
    command = "docker-compose", "--file=deploy/compose.yaml", "--env-file=/dev/null", "config"
    given = {"PROJECT": str(tmp_path), "DOCKER_HOST": f"unix://{tmp_path}/none"}
    secrets = dict.fromkeys(
        ["POSTGRES_PASSWORD", "KEYLANE_API_TOKEN", "GRAFANA_PASSWORD"], "x" * 32
    )
    assert "required variable" in run(*command, env=given, fails=True).stderr
    services = yaml.safe_load(run(*command, env=given | secrets).stdout)["services"]
    assert set(services) == {"keylane", "kafka", "postgres", "prometheus", "grafana"}
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        binds = [each["source"] for each in service["volumes"] if each["type"] == "bind"]
        assert all(Path(source).exists() for source in binds)
    settings = settings_from(services["keylane"]["environment"], tmp_path)
    listeners = services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    assert f"//{settings.kafka_client()['bootstrap.servers']}," in listeners


def test_the_image_does_not_run_as_root():
    *_, user = re.findall(r"^USER (\d+)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    values = yaml.safe_load((ROOT / "helm/keylane/values.yaml").read_text())
    assert int(user) == values["podSecurityContext"]["runAsUser"] != 0


def test_the_unit_is_valid_and_waits_for_a_graceful_stop(run, tmp_path):
    unit = (DEPLOY / "keylane.service").read_text()
    installed = unit.replace("/opt/keylane/bin", str(Path(sys.executable).parent))
    (tmp_path / "keylane.service").write_text(installed)
    # An unknown directive is only a warning.
    assert "keylane" not in run("systemd-analyze", "verify", tmp_path / "keylane.service").stderr
    assert int(re.search(r"TimeoutStopSec=(\d+)", unit)[1]) >= LONGEST_STOP


def test_the_dockerfile_lists_every_extra():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert f"# {', '.join(sorted(extras.keys() - {'dev'}))}." in (DEPLOY / "Dockerfile").read_text()


def test_the_variables_that_kubernetes_sets_for_services_are_no_settings(monkeypatch, tmp_path):
    own = {"KEYLANE_KAFKA_BOOTSTRAP_SERVERS": "keylane-kafka:9092", "KEYLANE_API_TOKEN_PORT": "t"}
    links = {
        name: value
        for service in ("keylane", "keylane-kafka", "keylane-schema-registry", "keylane-port-a")
        for name, value in service_links(service, "10.0.0.1", {"tcp-clients": 9092}).items()
    }
    monkeypatch.setattr(os, "environ", own | links)
    assert load_settings(tmp_path).variables == own
