"""Connectors."""

from typing import Annotated

from fastapi import Query

from keylane.messages.api import Page
from keylane.operations.connectors.shapes import ConnectorSummary
from keylane.web.api.shapes import Paged
from keylane.web.replies import page_of
from keylane.web.routing import OPERATOR_ONLY, Router, Stores

router = Router(tags=["Connectors"], dependencies=OPERATOR_ONLY)


@router.get("/connectors")
def list_connectors(stores: Stores, asked: Annotated[Paged, Query()]) -> Page[ConnectorSummary]:
    """The deployed connectors with their positions, lag and warnings, by name."""
    every = stores.connectors.connectors()
    found = [each for each in every if each.name > (asked.cursor or "")]
    return page_of(found, asked.limit, "name", len(every))
