"""Amazon Bedrock's Converse API, through boto3."""

from typing import Any

import boto3
from anyio.to_thread import current_default_thread_limiter
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError
from pydantic_ai.exceptions import UserError
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model
from pydantic_ai.models.bedrock import BedrockConverseModel
from pydantic_ai.providers.bedrock import BedrockProvider

from keylane.agents.llm.providers import Endpoint
from keylane.errors import UsageError

_MAX_REQUESTS = 1000  # at once; each takes a thread
_READ_TIMEOUT = 3600  # `attempt_timeout` is applied by the step; this ends the thread it leaves


def bedrock_adapter(endpoint: Endpoint, model_id: str) -> Model:
    try:
        return _Converse(model_id, provider=BedrockProvider(bedrock_client=_client(endpoint)))
    except BotoCoreError as error:  # its text may hold what a credential command printed
        cause = type(error).__name__
        raise UsageError(f"the AWS settings cannot be used ({cause}). Check AWS_*.") from None
    except UserError:
        raise UsageError("Bedrock's Converse API does not serve that model.") from None


def _client(endpoint: Endpoint) -> Any:
    session = boto3.Session(region_name=endpoint.region)
    if not (endpoint.api_key or session.get_credentials()):
        raise UsageError(
            "no AWS credentials were found. Set AWS_BEARER_TOKEN_BEDROCK, or AWS_ACCESS_KEY_ID "
            "and AWS_SECRET_ACCESS_KEY, or give the worker a role."
        )
    config = Config(
        retries={"total_max_attempts": 1, "mode": "standard"},
        read_timeout=_READ_TIMEOUT,
        max_pool_connections=_MAX_REQUESTS,
        ignore_configured_endpoint_urls=True,  # AWS_ENDPOINT_URL is the artifacts' S3 server
        signature_version=UNSIGNED if endpoint.api_key else None,
    )
    client = session.client("bedrock-runtime", endpoint_url=endpoint.base_url, config=config)

    def authorise(request: Any, **_: Any) -> None:
        request.headers["Authorization"] = f"Bearer {endpoint.api_key}"

    if endpoint.api_key:
        client.meta.events.register("request-created", authorise)
    return client


class _Converse(BedrockConverseModel):
    async def request(self, *arguments: Any, **named: Any) -> ModelResponse:
        threads = current_default_thread_limiter()  # 40, and the rest would wait out their time
        threads.total_tokens = max(threads.total_tokens, _MAX_REQUESTS)
        return await super().request(*arguments, **named)
