"""The senders of the agents that work together. They play rounds as those of flow control do."""

import time

from chaos.agents import SIGNALS, TIP_SECONDS

FATES = (None, "retry", "cancel", "cancel-late")


def families(sender, agent):
    """One of each fate, whose children compete for three keys. The operator reads a key's fate."""
    sent = {}
    for fate in sender.chance.sample(FATES, len(FATES)):
        serial = sender.sent.total()
        sent[fate] = sender.send(agent, f"{fate}.{serial}", fate=fate, serial=serial)
    sender.hear(sent[None])
    yield


def payments(sender, agent):
    """On a new key: before its first run, during it, and more than it takes, for the second."""
    key = f"k{sender.sent.total()}"

    def signal(name, count=1):
        for _ in range(count):
            sender.send(SIGNALS, key, name=name, twice=sender.sent[SIGNALS, key] % 3 == 1)

    signal("paid", 2)
    signal("tip")
    time.sleep(sender.chance.uniform(0, 1.5 * TIP_SECONDS))  # so that its expiry races the run
    sender.hear(sender.send(agent, key, takes=4))
    signal("paid", 3)
    signal("tip", 3)  # the two runs take two at most
    sender.send(agent, key, takes=2)
    time.sleep(sender.chance.uniform(0, 1))
    signal("paid")
    yield


def tallies(sender, agent):
    fates = (None, "fail", None)
    sender.hear(*[sender.send(agent, key, fate=fate) for fate in fates for key in "ab"])
    yield


def requests(sender, agent):
    """The operator rejects every third."""
    for _ in range(3):
        sender.send(agent, "a")
    sender.hear((agent, "a", sender.sent[agent, "a"] - 1))
    yield


SCRIPTS = {"parent": families, "payee": payments, "tally": tallies, "desk": requests}
