"""A real etcd, kube-apiserver and kube-controller-manager, all on loopback, and Helm."""

import json
import os
import secrets
import signal
import ssl
import subprocess
from contextlib import ExitStack, closing, contextmanager

import httpx2
import trustme
from support.waiting import wait_until

from keylane.local.files import cache_folder
from keylane.local.ports import LOOPBACK, free_port
from keylane.local.process import ChildProcess
from keylane.local.programs import _from_conda_forge

# None of these calls a pod or a node.
CONTROLLERS = (
    "deployment,replicaset,serviceaccount,garbagecollector,disruption,horizontalpodautoscaling"
)
PATHS = {
    "deployments": "/apis/apps/v1",
    "horizontalpodautoscalers": "/apis/autoscaling/v2",
    "poddisruptionbudgets": "/apis/policy/v1",
    "prometheusrules": "/apis/monitoring.coreos.com/v1",
    "servicemonitors": "/apis/monitoring.coreos.com/v1",
}
MERGE = {"Content-Type": "application/merge-patch+json"}


def program(package, major, name):
    return _from_conda_forge(package, major, cache_folder()) / "bin" / name


@contextmanager
def control_plane(folder):
    etcd, peers, port = f"http://{LOOPBACK}:{free_port()}", free_port(), free_port()
    cluster = Cluster(folder, f"https://{LOOPBACK}:{port}")
    with ExitStack() as stack:

        def start(package, major, name, /, **flags):
            options = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
            with (folder / f"{name}.log").open("wb") as log:
                command = [program(package, major, name), *options]
                child = ChildProcess(command, cwd=folder, env={}, stdout=log, stderr=log)
            stack.callback(child.end, signal.SIGKILL)

        start(
            *("etcd", 3, "etcd"),
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=f"http://{LOOPBACK}:{peers}",
            initial_advertise_peer_urls=f"http://{LOOPBACK}:{peers}",
            initial_cluster=f"one=http://{LOOPBACK}:{peers}",
            name="one",
        )
        start(
            *("kubernetes-server", 1, "kube-apiserver"),
            etcd_servers=etcd,
            bind_address=LOOPBACK,
            advertise_address=LOOPBACK,
            endpoint_reconciler_type="none",  # which would refuse a loopback address
            secure_port=port,
            tls_cert_file="server.crt",
            tls_private_key_file="server.key",
            token_auth_file="tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer=cluster.url,
            service_account_key_file="server.key",
            service_account_signing_key_file="server.key",
            service_cluster_ip_range="127.99.0.0/24",
        )
        wait_until(cluster.is_ready, f"kube-apiserver, whose log is in {folder}", timeout=180)
        start(
            *("kubernetes-server", 1, "kube-controller-manager"),
            kubeconfig="kubeconfig",
            bind_address=LOOPBACK,
            secure_port=0,
            leader_elect="false",
            controllers=CONTROLLERS,
            horizontal_pod_autoscaler_sync_period="1s",
            flex_volume_plugin_dir="plugins",
        )
        with closing(cluster.api):
            yield cluster


class Cluster:
    def __init__(self, folder, url):
        self.folder, self.url = folder, url
        authority, token = trustme.CA(), secrets.token_hex(16)
        certificate = authority.issue_cert(LOOPBACK, key_type=trustme.KeyType.RSA)
        authority.cert_pem.write_to_path(folder / "ca.crt")
        certificate.cert_chain_pems[0].write_to_path(folder / "server.crt")
        certificate.private_key_pem.write_to_path(folder / "server.key")
        (folder / "tokens.csv").write_text(f"{token},tester,1,system:masters\n")
        server = {"server": url, "certificate-authority": str(folder / "ca.crt")}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        (folder / "kubeconfig").chmod(0o600)
        self.api = httpx2.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=folder / "ca.crt"),
            trust_env=False,
            timeout=60,
        )

    def is_ready(self):
        try:
            return self.api.get("/readyz").is_success
        except httpx2.TransportError:
            return False

    def create(self, path, body):
        answer = self.api.post(path, json=body)
        assert answer.is_success, answer.text


class Namespace:
    """A new one, which admits only what the `restricted` Pod Security level allows."""

    def __init__(self, cluster, helm):
        self.cluster, self._helm, self.name = cluster, helm, f"t{secrets.token_hex(4)}"
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        cluster.create("/api/v1/namespaces", {"metadata": {"name": self.name, "labels": labels}})
        wait_until(lambda: self.all("serviceaccounts"), "the default service account")

    def path(self, kind, *more):
        return "/".join([PATHS.get(kind, "/api/v1"), "namespaces", self.name, kind, *more])

    def all(self, kind):
        items = self.cluster.api.get(self.path(kind)).raise_for_status().json()["items"]
        return {each["metadata"]["name"]: each for each in items}

    def create(self, kind, name, **fields):
        self.cluster.create(self.path(kind), {"metadata": {"name": name}, **fields})

    def patch(self, kind, *more, **fields):
        return self.cluster.api.patch(self.path(kind, *more), json=fields, headers=MERGE)

    def helm(self, *arguments, values=None):
        """A warning of the API server's, as of Pod Security, fails the test."""
        folder = self.cluster.folder
        done = subprocess.run(
            [self._helm, *arguments, f"--namespace={self.name}", *["--values=-"] * bool(values)],
            input=json.dumps(values),
            env={"HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig"), "PATH": os.defpath},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        assert "warning" not in done.stderr.lower(), done.stderr
