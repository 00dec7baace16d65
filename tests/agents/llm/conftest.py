import pytest
from support.chats import PLAIN_TEXT, Chats


@pytest.fixture(scope="module")
def chats(request, services, tmp_path_factory):
    """One node for a module, with its `AGENTS` and `FILES`."""
    with Chats(services, tmp_path_factory.mktemp("chats")) as chats:
        for name, fields in request.module.AGENTS.items():
            chats.llm(name, **fields)
            chats.write({f"middleware/{name}.py": PLAIN_TEXT})
        chats.write(request.module.FILES)
        chats.start()
        yield chats
