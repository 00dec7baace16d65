"""One request to one model, through pydantic-ai. Retries are steps, so the SDKs make none."""

from msgspec import structs
from pydantic_ai.direct import model_request
from pydantic_ai.messages import ModelResponse

from keylane.agents.llm.prices import price
from keylane.agents.llm.providers import Endpoint
from keylane.agents.llm.wire.adapters import adapter_for
from keylane.agents.llm.wire.faults import fault_of, unfinished
from keylane.agents.llm.wire.history import history_for
from keylane.agents.llm.wire.options import parameters_for, settings_for
from keylane.agents.llm.wire.replies import message_of
from keylane.agents.llm.wire.target import Target
from keylane.errors import KeylaneError
from keylane.journal.failures import describe
from keylane.messages.conversations import Fault, Reply, Request
from keylane.messages.results import TokenUsage


class ModelClient:
    def __init__(self, endpoint: Endpoint, model_id: str) -> None:
        self._model = adapter_for(endpoint, model_id)
        self._target = Target(endpoint.provider, model_id, endpoint.api, self._model.profile)
        self._secrets = endpoint.secrets

    async def request(self, request: Request) -> Reply:
        target = self._target
        try:
            response = await model_request(
                self._model,
                history_for(target, request),
                model_settings=settings_for(target, request),
                model_request_parameters=parameters_for(target, request),
                instrument=False,
            )
            usage = self._usage(response)
            if fault := unfinished(target, request, response):
                return Reply(None, self._storable(fault), usage)
            return Reply(message_of(target, request, response), None, usage)
        except Exception as error:
            return Reply(fault=self._storable(fault_of(request, error)))

    def _storable(self, fault: Fault) -> Fault:
        text = fault.error
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        return structs.replace(fault, error=describe(KeylaneError(text)))

    def _usage(self, response: ModelResponse) -> TokenUsage:
        used = response.usage
        counts = used.input_tokens, used.output_tokens, used.total_tokens, used.cache_read_tokens
        return TokenUsage(*counts, self._cost(response))

    def _cost(self, response: ModelResponse) -> float | None:
        target, used = self._target, response.usage
        if target.api == "openrouter" and used.cost is not None:  # its bill depends on the route
            return float(used.cost)
        if not used.total_tokens:  # nothing was counted, which does not make it free
            return None
        names = [target.name, f"{target.provider}/{response.model_name}"]
        if target.provider == "azure":  # a deployment may have any name
            names.reverse()
        return next((cost for name in names if (cost := price(name, used)) is not None), None)
