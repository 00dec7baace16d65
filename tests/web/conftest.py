import pytest
from support.chromium import chromium
from support.shop import open_shop


@pytest.fixture(scope="module")
def shop(services, tmp_path_factory, request):
    """With the files of the module's own `FILES` too."""
    more = getattr(request.module, "FILES", None)
    with open_shop(services, tmp_path_factory.mktemp("shop"), more) as shop:
        yield shop
        assert not shop.node.own_tracebacks


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, shop):
    """Signed in as the operator. It says yes when asked, and its script must not fail."""
    faults = []
    with browser.new_context(base_url=shop.url) as context:
        page = context.new_page()
        page.on("dialog", lambda dialog: dialog.accept())
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: "Content Security" in said.text and faults.append(said))
        page.goto(f"/login?token={shop.system.token}")
        yield page
    assert not faults
