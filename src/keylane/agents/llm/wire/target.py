"""The model that a request is made for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from keylane.agents.llm.providers import Api


@dataclass(frozen=True)
class Target:
    provider: str
    model_id: str
    api: Api
    profile: Mapping[str, Any]  # what pydantic-ai knows of the model

    @property
    def name(self) -> str:
        return f"{self.provider}/{self.model_id}"
