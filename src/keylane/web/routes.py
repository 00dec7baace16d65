"""Every router: the API's, in the order of its page, and the dashboard's."""

from keylane.web import sign_in
from keylane.web.api import (
    agents,
    bulk,
    connectors,
    dead_letters,
    erasure,
    events,
    run,
    runs,
    schedules,
    search,
    sessions,
    signals,
    states,
    verdicts,
    waits,
)
from keylane.web.pages import agents as agents_page
from keylane.web.pages import api as api_page
from keylane.web.pages import assets as assets_page
from keylane.web.pages import connectors as connectors_page
from keylane.web.pages import dead_letters as dead_letters_page
from keylane.web.pages import erasure as erasure_page
from keylane.web.pages import inbox as inbox_page
from keylane.web.pages import overview as overview_page
from keylane.web.pages import run as run_page
from keylane.web.pages import runs as runs_page
from keylane.web.pages import search as search_page
from keylane.web.pages import sessions as sessions_page
from keylane.web.pages import states as states_page
from keylane.web.pages import verdicts as verdicts_page

API_ROUTERS = (
    events.router,
    runs.router,
    run.router,
    bulk.router,
    search.router,
    waits.owners_router,
    signals.router,
    waits.router,
    verdicts.router,
    agents.router,
    connectors.router,
    schedules.router,
    sessions.router,
    states.router,
    dead_letters.router,
    erasure.router,
)
PAGE_ROUTERS = (
    sign_in.router,
    overview_page.router,
    inbox_page.owners_router,
    dead_letters_page.router,
    runs_page.router,
    run_page.router,
    search_page.router,
    verdicts_page.router,
    agents_page.router,
    connectors_page.router,
    sessions_page.router,
    states_page.router,
    erasure_page.router,
    api_page.router,
    assets_page.owners_router,
)
