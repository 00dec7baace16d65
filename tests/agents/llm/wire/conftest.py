import asyncio
import os
from dataclasses import replace

import pytest
from support.apis import APIS
from support.provider import Provider

from keylane.agents.llm.models import connect
from keylane.messages.conversations import Message, Request
from keylane.settings import settings_from


class Asker:
    """Asks the scripted provider through the real clients, set up by the usual variables."""

    def __init__(self, provider, runner, settings):
        self.provider, self.settings = provider, settings
        self._runner, self._clients = runner, {}

    def __call__(self, api, reply, *messages, model=None, **fields):
        api = replace(APIS[api], model=model) if model else APIS[api]
        if api.name not in self._clients:
            self._clients[api.name] = connect(api.name, self.settings)
        self.script = self.provider.script(api.model, [reply])
        messages = list(messages or [Message("user", "What do I owe?")])
        request = Request(fields.pop("instructions", "Be brief."), messages, **fields)
        return self._runner.run(self._clients[api.name].request(request))

    @property
    def sent(self):
        [request] = self.script.requests
        return request


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    with Provider() as provider, asyncio.Runner() as runner, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "GEMINI_"))]:
            patch.delenv(name)
        for api in APIS.values():
            for name, value in api.env(provider).items():
                patch.setenv(name, value)
        yield Asker(provider, runner, settings_from({}, tmp_path_factory.mktemp("asker")))
