"""`make test-chart`: real Helm installs, upgrades and rolls back the chart on a real API server."""

import json
import os
import re
import subprocess
from pathlib import Path

import httpx2
import pytest
import yaml
from deploy.cluster.control_plane import Namespace, control_plane
from deploy.cluster.kubelet import Kubelet
from deploy.test_chart import EVERYTHING, MANUAL
from formats.registry import Registry
from security.tokens.broker import AWS, REGION, TokenBroker
from security.tokens.issuer import Issuer
from support.commits import RELEASE, ROOT
from support.services import Services
from support.system import System
from support.waiting import wait_until
from tracing.collector import Collector

from keylane.service import Role

CHART = str(ROOT / "helm/keylane")
# The operator's own definitions can be given in place of these.
CRDS = Path(os.environ.get("MONITORING_CRDS") or Path(__file__).with_name("monitoring-crds.yaml"))
DOCUMENTED = [yaml.safe_load(t) for t in re.findall(r"```yaml\n# \w+.yaml\n(.*?)```", MANUAL, re.S)]
SCALED = {"autoscaling": {"enabled": True}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        for definition in yaml.safe_load_all(CRDS.read_text()):
            cluster.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        yield cluster


@pytest.fixture
def namespace(cluster, program):
    return Namespace(cluster, program("helm"))


def role_of(resource):
    return resource["metadata"]["labels"]["app.kubernetes.io/component"]


def deployments(namespace):
    return {role_of(each): each for each in namespace.all("deployments").values()}


def templates(namespace):
    return {role: each["spec"]["template"] for role, each in deployments(namespace).items()}


def workers(namespace):
    return deployments(namespace)["worker"]["spec"]["replicas"]


def await_admission(namespace):
    """Until each role has a pod of its present template, which Pod Security has let in."""

    def has_pods(each):
        status = each["status"]
        is_current = status.get("observedGeneration") == each["metadata"]["generation"]
        return is_current and status.get("updatedReplicas")

    wait_until(lambda: all(map(has_pods, deployments(namespace).values())), "each role's pods")


@pytest.mark.parametrize("name", ["keylane", "s" * 53, "shop.eu", "2027"])
def test_a_release_is_installed_given_every_option_and_rolled_back(namespace, name):
    namespace.helm("install", name, CHART)
    await_admission(namespace)
    first = templates(namespace)
    assert first.keys() == set(Role)

    namespace.helm("upgrade", name, CHART, values=EVERYTHING)
    await_admission(namespace)
    optional = "horizontalpodautoscalers", "servicemonitors", "prometheusrules"
    assert [len(namespace.all(kind)) for kind in optional] == [1, 1, 1]
    assert namespace.all("serviceaccounts")["keylane"]["metadata"]["annotations"]["a"] == "b"

    namespace.helm("rollback", name)
    assert templates(namespace) == first
    assert not any(map(namespace.all, optional))
    namespace.helm("uninstall", name)
    wait_until(lambda: not namespace.all("pods"), "the pods to go")


@pytest.mark.parametrize("values", DOCUMENTED, ids=["shop", "company"])
def test_the_manuals_values_are_installed(namespace, values):
    namespace.helm("upgrade", "--install", "shop", CHART, values=values)
    await_admission(namespace)


def test_a_new_role_for_the_account_replaces_the_pods(namespace):
    seen = []
    for role in ("first", "second"):
        values = {"serviceAccount": {"annotations": {"eks.amazonaws.com/role-arn": role}}}
        namespace.helm("upgrade", "--install", "shop", CHART, values=values)
        seen.append(templates(namespace)["worker"])
    assert seen[0] != seen[1]
    assert seen[1]["spec"]["serviceAccountName"] == "shop-keylane"


@pytest.mark.parametrize("applying", ["--server-side=true", "--server-side=false"])
def test_a_release_of_the_first_chart_is_upgraded_with_its_values(namespace, tmp_path, applying):
    archive = subprocess.check_output(["git", "archive", RELEASE, "helm", "deploy"], cwd=ROOT)
    subprocess.run(["tar", "-xC", tmp_path], input=archive, check=True)
    namespace.helm("install", "shop", tmp_path / "helm/keylane", applying)
    first = templates(namespace)
    namespace.helm("upgrade", "shop", CHART, "--reuse-values", "--set=leaseSeconds=20")
    await_admission(namespace)
    assert templates(namespace) != first
    namespace.helm("rollback", "shop")
    assert templates(namespace) == first


def test_a_variable_may_be_given_twice_and_a_number_may_stand_for_text(namespace):
    values = {
        "env": [{"name": "KEYLANE_LEASE_SECONDS", "value": "30"}, {"name": "A", "value": 2000000}],
        "roles": {"worker": {"env": [{"name": "A", "value": False}]}},
        "podAnnotations": {"prometheus.io/port": 8470},
        "rules": {"enabled": True, "labels": {"alerts": True}},
    }
    namespace.helm("install", "shop", CHART, values=values)
    for role, template in templates(namespace).items():
        given = {e["name"]: e.get("value") for e in template["spec"]["containers"][0]["env"]}
        assert given["KEYLANE_LEASE_SECONDS"] == "30"
        assert given["A"] == ("false" if role == "worker" else "2000000")


def test_upgrades_and_rollbacks_leave_the_number_of_workers_to_the_autoscaler(namespace):
    namespace.helm("install", "shop", CHART)
    namespace.helm("upgrade", "shop", CHART, values=SCALED)
    wait_until(lambda: workers(namespace) == 2, "the least number of workers")
    # With no metrics here, its bounds are what can make it scale.
    namespace.patch("deployments", "shop-keylane-worker", "scale", spec={"replicas": 12})
    wait_until(lambda: workers(namespace) == 10, "the greatest number of workers")

    namespace.helm("upgrade", "shop", CHART, values=SCALED | {"image": {"tag": "2"}})
    assert workers(namespace) == 10
    namespace.helm("rollback", "shop")
    assert workers(namespace) == 10

    namespace.helm("rollback", "shop", "1")
    assert not namespace.all("horizontalpodautoscalers")
    assert workers(namespace) == 2


@pytest.fixture
def company(services, tmp_path):
    with Issuer() as issuer, Registry("shop:registry-password") as registry, Collector() as spans:
        broker = TokenBroker(tmp_path, issuer)
        try:
            broker.start()
            with System(Services(broker.bootstrap, services.database), tmp_path) as system:
                yield system, broker, registry, spans
        finally:
            broker.kill()


def project(system, version, orders=None):
    files = {
        "agents/echo.yaml": "{name: echo, description: d, type: tool, tool_name: echo.say}",
        "tools/echo.py": f"def say(payload): return [{version}, payload['n']]",
    }
    if orders:
        files["connectors/in.yaml"] = f"""{{type: kafka, mode: inbound, agents: [echo],
            format: avro, config: {{topic: {orders}, auto_offset_reset: earliest}}}}"""
    system.write(files, system.folder / f"image-{version}")
    return system.folder / f"image-{version}"


def ready_behind(kubelet, service):
    selector = kubelet.namespace.all("services")[service]["spec"]["selector"].items()
    ready = dict(kubelet.ready)
    return [kubelet.nodes[n] for n in ready if selector <= ready[n]["metadata"]["labels"].items()]


def settle(kubelet, pods):
    def is_rolled_out(each):
        status, wanted = each["status"], each["spec"]["replicas"]
        is_current = status.get("observedGeneration") == each["metadata"]["generation"]
        return is_current and status.get("replicas") == status.get("updatedReplicas") == wanted

    def has_settled():
        kubelet.raise_failures()
        return all(map(is_rolled_out, deployments(kubelet.namespace).values())) and (
            len(kubelet.namespace.all("pods")) == len(kubelet.ready) == pods
        )

    wait_until(has_settled, f"{pods} ready pods of this revision, and no other", timeout=300)


def output_of(kubelet, system, number):
    """Of an event that is sent to a pod behind the API's Service."""
    node = ready_behind(kubelet, "keylane-api")[0]
    headers = {"Authorization": f"Bearer {system.token}"}
    url = f"{node.url}/api/v1/agents/echo/events"
    httpx2.post(
        url, json={"n": number}, headers=headers, trust_env=False, timeout=60
    ).raise_for_status()
    return await_output(system, number)


def await_output(system, number):
    def found():
        return [each["output"] for each in system.results() if each["output"][1] == number]

    [output] = wait_until(found, f"the result of event {number}", timeout=120)
    return output


def test_the_pods_run_events_through_an_upgrade_and_a_rollback(namespace, company):
    system, broker, registry, collector = company
    orders = system.topic("orders")
    images = {"keylane:0.1.0": project(system, 1), "keylane:2": project(system, 2, orders)}
    secrets = {
        "database-url": system.services.database,
        "api-token": system.token,
        "registry-login": registry.login,
        "otlp-headers": "x-key=collector-password",
    }
    namespace.create("secrets", "keylane", stringData=secrets)
    namespace.create("secrets", "aws", stringData={n: v for n, v in AWS.items() if v})
    namespace.create("secrets", "ca", stringData={"ca.crt": (system.folder / "ca.crt").read_text()})
    namespace.create("configmaps", "region", data={"AWS_REGION": REGION})
    claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    namespace.create("persistentvolumeclaims", "keylane-artifacts", spec=claim)
    bound = {"status": {"phase": "Bound"}}
    namespace.patch("persistentvolumeclaims", "keylane-artifacts", "status", **bound)
    for name in ("keylane-kafka", "keylane-schema-registry"):
        namespace.create("services", name, spec={"ports": [{"name": "clients", "port": 9092}]})
    least = {"environment": system.environment, "kafka": {"bootstrapServers": broker.bootstrap}}

    def secret(key):
        return {"name": "keylane", "key": key}

    everything = least | {
        "image": {"tag": "2"},
        "kafka": {
            "bootstrapServers": broker.iam["KEYLANE_KAFKA_BOOTSTRAP_SERVERS"],
            "properties": {
                "sasl.mechanism": "AWS_MSK_IAM",
                "ssl.ca.location": "/etc/keylane/tls/ca.crt",
            },
        },
        "tlsSecret": "ca",
        "envFrom": [{"secretRef": {"name": "aws"}}, {"configMapRef": {"name": "region"}}],
        "serviceAccount": {"create": True},
        "schemaRegistry": {
            "url": registry.url,
            "secretProperties": {"basic.auth.user.info": secret("registry-login")},
        },
        "otel": {
            "endpoint": collector.url,
            "secretProperties": {"exporter.otlp.headers": secret("otlp-headers")},
        },
        "roles": {role: {"replicas": 1} for role in Role if role != "worker"},
        **{option: {"enabled": True} for option in ("serviceMonitor", "rules", "autoscaling")},
    }

    with Kubelet(namespace, system, images) as kubelet:
        namespace.helm("install", "keylane", CHART, values=least)
        settle(kubelet, 10)
        assert output_of(kubelet, system, 1) == [1, 1]
        assert [n.get("/metrics")[0] for n in ready_behind(kubelet, "keylane-metrics")] == [
            200
        ] * 10
        budgets = "poddisruptionbudgets"
        wait_until(
            lambda: (
                [b["status"]["disruptionsAllowed"] for b in namespace.all(budgets).values()]
                == [1] * len(Role)
            ),
            "each budget to let one pod go",
        )

        kubelet.forces_links = True
        namespace.helm("upgrade", "keylane", CHART, values=everything)
        settle(kubelet, 6)
        schema = {"type": "record", "name": "Order", "fields": [{"name": "n", "type": "long"}]}
        system.produce(orders, [registry.avro(orders, schema, {"n": 2})])
        assert await_output(system, 2) == [2, 2]
        assert output_of(kubelet, system, 3) == [2, 3]
        wait_until(lambda: collector.spans, "a span")
        assert "collector-password" in str(collector.headers)

        namespace.helm("rollback", "keylane")
        settle(kubelet, 10)
        assert output_of(kubelet, system, 4) == [1, 4]

        namespace.helm("uninstall", "keylane")
        settle(kubelet, 0)
    assert set(kubelet.exits.values()) == {0}  # one that outlasts its grace is killed
    assert len(kubelet.exits) >= 26
    for node in kubelet.nodes.values():
        assert not [line for line in node.log.splitlines() if json.loads(line)["level"] == "error"]
        # The image's own files are read-only.
        written = {path.name for path in (node.log_path.parent / "project").iterdir()}
        assert written <= {"agents", "tools", "connectors"}
