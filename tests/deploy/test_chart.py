"""The Helm chart: real Helm renders it, and what it renders really starts."""

import json
import re
import signal
import urllib.parse
import urllib.request
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from support.nodes import Node
from support.waiting import wait_until

from keylane.cli.run import EXIT_SECONDS
from keylane.local.ports import LOOPBACK, free_port
from keylane.local.process import ChildProcess
from keylane.node import HANDOVER_SECONDS
from keylane.service import Role

CHART = "helm/keylane"
PROMETHEUS = Path(__file__).parents[2] / "deploy/prometheus"
MANUAL = (Path(__file__).parents[2] / "docs/deploying.md").read_text()
DOCUMENTED = yaml.safe_load(re.search(r"# shop.yaml\n(.*?)```", MANUAL, re.DOTALL)[1])
EVERYTHING = {
    "graceSeconds": 600,
    "workerCapacity": 1_000_000,
    "kafka": {
        "properties": {"security.protocol": "SASL_SSL", "socket.timeout.ms": 30000},
        "secretProperties": {"sasl.password": {"name": "kafka", "key": "password"}},
    },
    "tlsSecret": "certificates",
    "artifacts": {"url": "s3://bucket/keylane"},
    "env": [{"name": "TZ", "value": "UTC"}],
    "roles": {"worker": {"envFrom": [{"secretRef": {"name": "s"}}], "nodeSelector": {"a": "b"}}},
    "serviceAccountName": "keylane",
    "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "serviceAccount": {"annotations": {"a": "b"}},
    "schemaRegistry": {
        "url": "https://registry",
        "secretProperties": {"basic.auth.user.info": {"name": "registry", "key": "password"}},
    },
    "otel": {"endpoint": "http://collector:4318", "properties": {"traces.sampler.arg": 0.5}},
    "rules": {"enabled": True},
    "autoscaling": {"enabled": True},
}


@pytest.fixture
def render(run):
    def render(values):
        command = "helm", "template", "shop", CHART, "--values=-"
        rendered = run(*command, input=json.dumps(values)).stdout
        return [each for each in yaml.safe_load_all(rendered) if each]

    return render


def of_kind(kind, manifests):
    return [each for each in manifests if each["kind"] == kind]


def pods(manifests):
    templates = [each["spec"]["template"] for each in of_kind("Deployment", manifests)]
    return {t["metadata"]["labels"]["app.kubernetes.io/component"]: t["spec"] for t in templates}


def variables(pod, secrets):
    return {
        each["name"]: each.get("value") or secrets[each["valueFrom"]["secretKeyRef"]["key"]]
        for each in pod["containers"][0]["env"]
    }


@pytest.mark.parametrize(
    ("values", "version"), [({}, "1.27"), (DOCUMENTED, "1.37"), (EVERYTHING, "1.37")]
)
def test_the_manifests_fit_kubernetes_schemas(run, render, tmp_path, values, version):
    (tmp_path / "values.json").write_text(json.dumps(values))
    run("helm", "lint", "--strict", CHART, "--values", tmp_path / "values.json")
    manifests = render(values)
    assert len(of_kind("PodDisruptionBudget", manifests)) == len(pods(manifests)) == len(Role)
    for manifest in manifests:
        if not manifest["apiVersion"].startswith("monitoring."):  # the operator's own kinds
            kubernetes_validate.validate(manifest, version, strict=True)


def test_options_reach_the_manifests_and_secrets_only_the_roles_that_need_them(render):
    manifests = render(EVERYTHING)
    by_role, secrets = pods(manifests), {"password": "p", "database-url": "d", "api-token": "t"}
    given = {role: variables(pod, secrets) for role, pod in by_role.items()}
    assert {role for role in given if "KEYLANE_DATABASE_URL" in given[role]} == {"worker", "api"}
    assert {role for role in given if "KEYLANE_API_TOKEN" in given[role]} == {"api"}
    assert given["health"]["KEYLANE_KAFKA_SASL_PASSWORD"] == "p"
    reading = {
        role for role in given if "KEYLANE_SCHEMA_REGISTRY_BASIC_AUTH_USER_INFO" in given[role]
    }
    assert reading == {"router", "worker", "api"}
    assert given["worker"]["OTEL_TRACES_SAMPLER_ARG"] == "0.5"
    assert given["worker"]["KEYLANE_WORKER_CAPACITY"] == "1000000"
    for role, pod in by_role.items():
        longest_stop = 600 * (role == "worker") + 3 * HANDOVER_SECONDS + EXIT_SECONDS
        assert pod["terminationGracePeriodSeconds"] >= longest_stop

    [rules], [monitor] = of_kind("PrometheusRule", manifests), of_kind("ServiceMonitor", manifests)
    assert rules["spec"] == yaml.safe_load((PROMETHEUS / "rules.yml").read_text())
    wanted = monitor["spec"]["selector"]["matchLabels"].items()
    services = [each["metadata"] for each in of_kind("Service", manifests)]
    assert [s["name"] for s in services if wanted <= s["labels"].items()] == [
        "shop-keylane-metrics"
    ]
    [scaler] = of_kind("HorizontalPodAutoscaler", manifests)
    [unsized] = [
        each for each in of_kind("Deployment", manifests) if "replicas" not in each["spec"]
    ]
    assert scaler["spec"]["scaleTargetRef"]["name"] == unsized["metadata"]["name"]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"roles": {"workers": {"replicas": 1}}}, "workers"),
        ({"environment": "Production"}, "environment"),
        ({"kafka": {"properties": {"sasl.password": "p"}}}, "sasl.password"),
        ({"schemaRegistry": {"properties": {"basic.auth.user.info": "a:b"}}}, "user.info"),
        ({"autoscaling": {"enabled": True, "maxReplicas": 1}}, "maxReplicas"),
        ({"artifacts": {"claim": ""}}, "artifacts.url"),
    ],
)
def test_wrong_values_are_refused_by_name(run, values, named):
    refusal = run("helm", "template", CHART, "--values=-", input=json.dumps(values), fails=True)
    assert named in refusal.stderr


def start_pod(system, role, pod):
    """Do a kubelet's part. A pod's own address and volume become a free port and a folder."""
    [container] = pod["containers"]
    given = variables(pod, {"database-url": system.services.database, "api-token": system.token})
    assert container["command"] == ["keylane"]
    assert given["KEYLANE_HTTP_ADDRESS"] == f"0.0.0.0:{container['ports'][0]['containerPort']}"
    mounts = {each["mountPath"]: system.folder / each["name"] for each in container["volumeMounts"]}
    given = {name: mounts.get(value, value) for name, value in given.items()}
    given["KEYLANE_HTTP_ADDRESS"] = f"{LOOPBACK}:{free_port()}"
    log = system.folder / f"{role}.log"
    node = Node(container["args"], directory=system.directory, variables=given, log_path=log)
    system.nodes.append(node)
    return node


def start_prometheus(program, system, port):
    config = yaml.safe_load((PROMETHEUS / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(PROMETHEUS / name) for name in config["rule_files"]]
    targets = [node.url.removeprefix("http://") for node in system.nodes]
    config["scrape_configs"][0]["static_configs"][0]["targets"] = targets
    (system.folder / "prometheus.yml").write_text(yaml.dump(config))
    options = "--config.file=prometheus.yml", "--storage.tsdb.path=samples"
    command = [program("prometheus"), *options, f"--web.listen-address={LOOPBACK}:{port}"]
    return ChildProcess(command, cwd=system.folder)


def query(port, expression):
    url = f"http://{LOOPBACK}:{port}/api/v1/query?query={urllib.parse.quote(expression)}"
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
            return json.load(answer)["data"]["result"]
    except OSError:
        return None


def test_the_rendered_roles_run_an_event_and_prometheus_sees_it(program, render, system):
    system.write(
        {
            "agents/echo.yaml": """{name: echo, description: d, type: tool, tool_name: echo.say,
                health: {deliverable: echo.is_there}}""",
            "tools/echo.py": "def say(payload): return payload['n']",
            "checks/echo.py": "def is_there(output, context): return False",
        }
    )
    kafka = {"bootstrapServers": system.services.kafka, "properties": {"client.id": "shop"}}
    by_role = pods(render({"environment": system.environment, "partitions": 2, "kafka": kafka}))
    nodes = {role: start_pod(system, role, pod) for role, pod in by_role.items()}
    prometheus = start_prometheus(program, system, port := free_port())
    try:
        for role, node in nodes.items():
            node.wait_ready()
            for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
                assert node.get(by_role[role]["containers"][0][probe]["httpGet"]["path"])[0] == 200
        [result] = system.json("send", "echo", '{"n": 7}', "--wait")
        assert result["output"] == 7
        for expression in (
            'sum(up{job="keylane"}) == 5',
            'keylane_runs_total{agent="echo", outcome="completed"} == 1',
            'ALERTS{alertname="KeylaneFalseSuccess", alertstate="firing", environment="default"}',
            "environment:keylane_demand:sum == 0",
        ):
            wait_until(lambda asked=expression: query(port, asked), expression)
    finally:
        prometheus.end(signal.SIGKILL)
    for node in nodes.values():
        node.process.terminate()
    assert [node.wait() for node in nodes.values()] == [0] * len(Role)
