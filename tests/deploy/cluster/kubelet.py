"""A kubelet's part, with no container engine: each pod's command runs as a process.

A pod's address becomes a free port on loopback, its volumes become folders, and its image is this
Python with a project's folder. Users, capabilities and resources are not applied.
"""

import base64
import os
import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.nodes import Node

from keylane.local.ports import LOOPBACK, free_port


def service_links(name, address, ports):
    """The variables that each pod of a namespace gets for one of its Services."""

    def variable(text):
        return text.upper().replace("-", "_")

    first = next(iter(ports.values()))
    links = {"SERVICE_HOST": address, "SERVICE_PORT": first, "PORT": f"tcp://{address}:{first}"}
    for label, port in ports.items():
        links |= {
            f"SERVICE_PORT_{variable(label)}": port,
            f"PORT_{port}_TCP": f"tcp://{address}:{port}",
            f"PORT_{port}_TCP_PROTO": "tcp",
            f"PORT_{port}_TCP_PORT": port,
            f"PORT_{port}_TCP_ADDR": address,
        }
    return {f"{variable(name)}_{suffix}": str(value) for suffix, value in links.items()}


class Kubelet:
    """Runs the namespace's pods while it is open. `images` are project folders, by image."""

    def __init__(self, namespace, system, images):
        self.namespace, self._system, self._images = namespace, system, images
        self.forces_links = False  # as for a pod that someone else's manifest describes
        self.nodes, self.ready, self.exits = {}, {}, {}
        self._lives = {}
        self._closing = threading.Event()
        self._pool = ThreadPoolExecutor(64)

    def __enter__(self):
        self._watching = self._pool.submit(self._watch)
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._pool.shutdown()
        self.raise_failures()

    def raise_failures(self):
        for each in (self._watching, *self._lives.copy().values()):
            if each.done():
                each.result()

    def _watch(self):
        while not self._closing.wait(0.3):
            self._pods = self.namespace.all("pods")
            for name in self._pods.keys() - self._lives.keys():
                self._lives[name] = self._pool.submit(self._live, name, self._pods[name])

    def _live(self, name, pod):
        namespace, [container] = self.namespace, pod["spec"]["containers"]
        # Only a pod that has a node is given its grace.
        binding = {"metadata": {"name": name}, "target": {"name": "test"}}
        if not namespace.cluster.api.post(
            namespace.path("pods", name, "binding"), json=binding
        ).is_success:
            return  # it is gone already
        node = self.nodes[name] = self._start(name, pod["spec"], container)
        has_started = False
        while not self._pods[name]["metadata"].get("deletionTimestamp"):
            if self._closing.wait(0.3):
                return
            assert node.running, node.log
            if has_started := has_started or _passes(node, container, "startupProbe"):
                assert _passes(node, container, "livenessProbe"), node.log
                self._report(name, pod, _passes(node, container, "readinessProbe"))
        self.ready.pop(name, None)
        status = node.stop(self._pods[name]["metadata"]["deletionGracePeriodSeconds"])
        if has_started:
            self.exits[name] = status
        namespace.cluster.api.delete(namespace.path("pods", name), params={"gracePeriodSeconds": 0})

    def _report(self, name, pod, is_ready):
        if is_ready == (name in self.ready):
            return
        if is_ready:
            self.ready[name] = pod
        else:
            del self.ready[name]
        conditions = [{"type": "Ready", "status": str(is_ready)}]
        status = {"phase": "Running", "conditions": conditions}
        self.namespace.patch("pods", name, "status", status=status).raise_for_status()

    def _start(self, name, spec, container):
        root = self._system.folder / "pods" / name
        shutil.copytree(self._images[container["image"]], root / "project")
        mounts = self._mount(root, spec, container)
        variables = dict.fromkeys(name for name in os.environ if name.startswith(("AWS_", "OTEL_")))
        for variable, value in self._variables(spec, container).items():
            mount = next((each for each in mounts if f"{value}/".startswith(f"{each}/")), None)
            variables[variable] = value.replace(mount, str(mounts[mount]), 1) if mount else value
        [port] = container["ports"]
        assert variables["KEYLANE_HTTP_ADDRESS"] == f"0.0.0.0:{port['containerPort']}"
        variables["KEYLANE_HTTP_ADDRESS"] = f"{LOOPBACK}:{free_port()}"
        program, *arguments = container["command"] + container["args"]
        node = Node(
            arguments,
            directory=root / "project",
            variables=variables,
            log_path=root / "log",
            command=[Path(sys.executable).with_name(program)],
        )
        self._system.nodes.append(node)
        return node

    def _mount(self, root, spec, container):
        folders = {}
        for volume in spec["volumes"]:
            claim = volume.get("persistentVolumeClaim", {}).get("claimName")
            assert not claim or claim in self.namespace.all("persistentvolumeclaims")
            folder = folders[volume["name"]] = (
                root.parent / claim if claim else root / volume["name"]
            )
            folder.mkdir(exist_ok=True)
            if secret := volume.get("secret"):
                for key, text in self._data("secret", secret["secretName"]).items():
                    (folder / key).write_text(text)
        return {each["mountPath"]: folders[each["name"]] for each in container["volumeMounts"]}

    def _variables(self, spec, container):
        found = {}
        if spec["enableServiceLinks"] or self.forces_links:
            for name, service in self.namespace.all("services").items():
                if (address := service["spec"]["clusterIP"]) != "None":
                    ports = {each["name"]: each["port"] for each in service["spec"]["ports"]}
                    found |= service_links(name, address, ports)
        for source in container.get("envFrom", ()):
            [(kind, reference)] = source.items()
            found |= self._data(kind, reference["name"])
        for each in container["env"]:
            if source := each.get("valueFrom"):
                [(kind, reference)] = source.items()
                found[each["name"]] = self._data(kind, reference["name"])[reference["key"]]
            else:
                value = each.get("value", "")
                found[each["name"]] = re.sub(r"\$\((\w+)\)", lambda m: found.get(m[1], m[0]), value)
        return found

    def _data(self, kind, name):
        if kind.startswith("configMap"):
            return self.namespace.all("configmaps")[name]["data"]
        data = self.namespace.all("secrets")[name]["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}


def _passes(node, container, probe):
    request = container[probe]["httpGet"]
    assert request["port"] == container["ports"][0]["name"]
    return node.get(request["path"])[0] == 200
