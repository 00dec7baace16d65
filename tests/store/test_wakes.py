"""A busy worker looks for claimable runs now and then, and holds back no other wake."""

import asyncio

from keylane.store import wakes
from keylane.store.wakes import IF_CLAIMABLE, OwedWakes


def sent_after(*commits):
    async def commit_each():
        sent = []

        async def send(reason):
            sent.append(reason)

        owed = OwedWakes(send)
        for reasons in commits:
            owed.add(reasons)
            await asyncio.sleep(0)
        at_once = list(sent)
        await asyncio.gather(*owed.sending.values())
        return at_once, sent[len(at_once) :]

    return asyncio.run(commit_each())


def test_one_look_covers_the_commits_that_follow_another(monkeypatch):
    monkeypatch.setattr(wakes, "LOOK_SECONDS", 0.3)
    look = [IF_CLAIMABLE]
    assert sent_after(look, look, ["mail"], look, ["mail"]) == ([*look, "mail", "mail"], look)


def test_a_lone_commit_gets_its_look_at_once():
    assert sent_after([IF_CLAIMABLE]) == ([IF_CLAIMABLE], [])
