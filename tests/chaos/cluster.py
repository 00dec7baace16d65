"""Three brokers and PostgreSQL. Keylane's nodes reach the brokers through proxies."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from chaos.proxy import Proxy
from confluent_kafka.admin import AdminClient
from support.services import Services
from support.waiting import wait_until

from keylane.local.kafka import Kafka, new_cluster_id
from keylane.local.ports import LOOPBACK, free_port
from keylane.local.postgres import Postgres

BROKERS = 3
PROPERTIES = {
    "default.replication.factor": "3",
    "min.insync.replicas": "2",
    "offsets.topic.replication.factor": "3",
    "transaction.state.log.replication.factor": "3",
    "transaction.state.log.min.isr": "2",
    "offsets.topic.num.partitions": "3",
    "transaction.state.log.num.partitions": "3",
    # As in production, replicas keep a write safe, and not a flush.
    "log.flush.interval.messages": str(2**63 - 1),
    "inter.broker.listener.name": "DIRECT",
    "listener.security.protocol.map": "DIRECT:PLAINTEXT,PROXIED:PLAINTEXT,CONTROLLER:PLAINTEXT",
    # A dead broker is noticed, and leads again after its return, within one seed.
    "broker.session.timeout.ms": "4000",
    "broker.heartbeat.interval.ms": "500",
    "leader.imbalance.check.interval.seconds": "15",
    "log.segment.delete.delay.ms": "1000",
}


class Cluster:
    def __init__(self, folder):
        self.postgres = Postgres(folder / "postgres")
        self.proxies = [Proxy(free_port()) for _ in range(BROKERS)]
        controllers = [free_port() for _ in range(BROKERS)]
        voters = ",".join(f"{n}@{LOOPBACK}:{port}" for n, port in enumerate(controllers))
        cluster_id, self.brokers = new_cluster_id(), []
        for n, proxy in enumerate(self.proxies):
            port = free_port()
            direct = f"DIRECT://{LOOPBACK}:{port}"
            own = {
                "node.id": str(n),
                "controller.quorum.voters": voters,
                "listeners": f"{direct},PROXIED://{LOOPBACK}:{proxy.target_port},"
                f"CONTROLLER://{LOOPBACK}:{controllers[n]}",
                "advertised.listeners": f"{direct},PROXIED://{LOOPBACK}:{proxy.port}",
            }
            home = folder / f"kafka-{n}"
            self.brokers.append(
                Kafka(home, port, PROPERTIES | own, cluster_id=cluster_id, heap="512m")
            )
        self.servers = [*self.brokers, self.postgres]
        self.proxied = ",".join(f"{LOOPBACK}:{proxy.port}" for proxy in self.proxies)

    @property
    def services(self):
        """The way in for the harness itself, which no proxy disturbs."""
        return Services(",".join(broker.bootstrap for broker in self.brokers), self.postgres.url)

    def __enter__(self):
        with ExitStack() as stack:
            for proxy in self.proxies:
                stack.enter_context(proxy)
            for server in self.servers:
                stack.callback(server.kill)  # its data is thrown away
            self.heal()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def heal(self):
        """Return when every server is up, and every replica is in sync."""
        stopped = [server for server in self.servers if not server.running]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda server: server.launch(), stopped))
        for server in self.servers:
            server.wait_ready()
        admin = AdminClient({"bootstrap.servers": self.services.kafka, "log_level": 0})

        def whole():
            found = admin.list_topics(timeout=60)
            partitions = [p for topic in found.topics.values() for p in topic.partitions.values()]
            return len(found.brokers) == BROKERS and all(len(p.isrs) == BROKERS for p in partitions)

        wait_until(whole, "every replica to be in sync", timeout=120)
