import asyncio

import pytest

from keylane.agents.browser.approvals import StandingApprovals
from keylane.agents.browser.tools import NO_PAGE
from keylane.errors import StepFailed

CLICK = b'{"action": "click", "target": "e5"}'
PAGE = {"url": "https://shop.test/", "outline": '- button "Pay 5" [ref=e5] [cursor=pointer]'}


async def returning(result):
    return result


async def finding_no_page():
    raise StepFailed(f"web_browser_act failed: {NO_PAGE}")


@pytest.mark.parametrize(
    ("approved", "reopened", "arguments", "stands"),
    [
        (True, {}, CLICK, True),
        (True, {"outline": '- button "Pay 5" [active] [ref=e5]'}, CLICK, True),
        (False, {}, CLICK, False),
        (True, {"url": "https://other.test/"}, CLICK, False),
        (True, {"outline": '- button "Pay 500" [ref=e5]'}, CLICK, False),
        (True, {}, CLICK.replace(b"e5", b"e6"), False),
    ],
)
def test_an_approval_stands_once_and_only_for_the_same_thing(approved, reopened, arguments, stands):
    standing = StandingApprovals()
    asyncio.run(standing.follow(returning(PAGE), None, False))
    subject = standing.subject("web_browser_act", CLICK)
    with pytest.raises(StepFailed):
        asyncio.run(standing.follow(finding_no_page(), subject, approved))
    asyncio.run(standing.follow(returning(PAGE | reopened), None, False))
    again = standing.subject("web_browser_act", arguments)
    assert [standing.spend(again), standing.spend(again)] == [stands, False]
