"""Tokens for Amazon MSK's IAM access control, signed with the process's AWS credentials."""

import os
import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from keylane.errors import KeylaneError, Unreachable, UsageError
from keylane.settings import kafka_variable
from keylane.streams.login.tokens import Token

REGION = "aws.region"

_REGION_NAME = r"[a-z]{2,4}(?:-[a-z]+)+-\d+"
_BROKER = re.compile(
    rf"\.kafka(?:-serverless)?\.({_REGION_NAME})\.amazonaws\.com(?:\.cn)?\.?(?:[:,\s]|$)"
)


def region_in(servers: str) -> str | None:
    found = _BROKER.search(servers.lower())
    return found[1] if found else None


def missing_signer() -> str | None:
    if find_spec("aws_msk_iam_sasl_signer"):
        return None
    return "Support for Amazon MSK's IAM is not installed. Run: pip install 'keylane[msk]'"


class MskIssuer:
    def __init__(self, properties: Mapping[str, str]) -> None:
        if cause := missing_signer():
            raise UsageError(cause)
        from botocore.exceptions import BotoCoreError
        from botocore.session import Session

        # One session, because each new one names an assumed role's session anew, and a broker
        # refuses a principal that changes when a connection logs in again.
        self._session = Session()
        try:
            # The brokers' names come before AWS_REGION, which is where this process runs.
            region = (
                properties.get(REGION)
                or region_in(properties["bootstrap.servers"])
                or os.environ.get("AWS_REGION")
                or self._session.get_config_variable("region")
            )
        except BotoCoreError as error:
            raise UsageError(f"Cannot read the AWS settings for Amazon MSK: {error}") from None
        self.region = (region or "").strip().lower()
        if not re.fullmatch(_REGION_NAME, self.region):
            cause = f"{region!r} is not one" if region else "the brokers' names do not show it"
            raise UsageError(
                f"Amazon MSK's IAM needs the cluster's region, and {cause}. "
                f"Set {kafka_variable(REGION)} or AWS_REGION, as in eu-west-1."
            )

    def issue(self) -> Token:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
        from botocore.credentials import CredentialProvider

        credentials = self._credentials()
        provider = CredentialProvider()
        provider.load = lambda: credentials
        value, expires_ms = MSKAuthTokenProvider.generate_auth_token_from_credentials_provider(
            self.region, provider
        )
        advice = (
            f"The token is signed for {self.region}. Check that this is the cluster's region, and "
            "that the IAM policy of these AWS credentials allows kafka-cluster:Connect."
        )
        return Token(value, expires_ms / 1000, advice)

    def _credentials(self) -> Any:
        from botocore import exceptions
        from botocore.credentials import RefreshableCredentials
        from botocore.session import Session

        try:
            found = self._session.get_credentials()
            credentials = found and found.get_frozen_credentials()
            if not isinstance(found, RefreshableCredentials):
                self._session = Session()  # which reads a rotated file of credentials again
        except Exception as error:  # a provider may raise anything, as for a missing token file
            answer = getattr(error, "response", None) or {}
            is_outage = answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= 500 or (
                isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)
                or "container-role" in str(error)
            )
            kind = Unreachable if is_outage else KeylaneError
            raise kind(f"Cannot get AWS credentials for Amazon MSK: {error}") from None
        if not (credentials and credentials.access_key and credentials.secret_key):
            raise KeylaneError(
                "Amazon MSK's IAM needs AWS credentials, and there are none. Give the process a "
                "role, or set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        return credentials
