"""librdkafka reports no error for an offset whose request was cut off."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from chaos.proxy import Proxy
from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient, NewTopic
from support.waiting import wait_until

from keylane.local.kafka import Kafka
from keylane.local.ports import LOOPBACK, free_port
from keylane.streams import clients

CUTS = 3


def behind(proxy, folder):
    port, controller = free_port(), free_port()
    direct = f"DIRECT://{LOOPBACK}:{port}"
    properties = {
        "node.id": "0",
        "controller.quorum.voters": f"0@{LOOPBACK}:{controller}",
        "inter.broker.listener.name": "DIRECT",
        "listener.security.protocol.map": "DIRECT:PLAINTEXT,PROXIED:PLAINTEXT,CONTROLLER:PLAINTEXT",
        "listeners": f"{direct},PROXIED://{LOOPBACK}:{proxy.target_port},"
        f"CONTROLLER://{LOOPBACK}:{controller}",
        "advertised.listeners": f"{direct},PROXIED://{LOOPBACK}:{proxy.port}",
    }
    return Kafka(folder, port, properties, heap="256m")


def test_an_offset_that_never_arrived_is_not_taken_for_an_empty_partition(tmp_path):
    answers, cuts = [], []

    def keep_asking():
        admin = AdminClient(options)
        while len(cuts) < CUTS:
            with suppress(KafkaException):
                answers.extend(clients.end_offsets(admin, [("topic", 0)]).values())

    with Proxy(free_port()) as proxy, behind(proxy, tmp_path), ThreadPoolExecutor(8) as pool:
        options = {"bootstrap.servers": f"{LOOPBACK}:{proxy.port}", "log_level": 0}
        admin = AdminClient(options)
        admin.create_topics([NewTopic("topic", 1)])["topic"].result()
        askers = [pool.submit(keep_asking) for _ in range(8)]
        try:
            while len(cuts) < CUTS:
                enough = len(answers) + 200
                wait_until(lambda enough=enough: len(answers) > enough, what="answers")
                with proxy.cut():
                    cuts.append(None)
        finally:
            cuts += [None] * CUTS
        for asker in askers:
            asker.result()
    assert set(answers) == {0}
