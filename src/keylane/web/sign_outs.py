"""Sign-ins that have been ended. They are in PostgreSQL, so that every api process knows them."""

from keylane.store.database import scalar
from keylane.store.sql import SQL
from keylane.web.backend import Backend
from keylane.web.tokens import expiry_of, unsigned


def sign_out(backend: Backend, cookie: str) -> None:
    with backend.database() as db:
        db.execute(SQL["sign_out"], {"sign_in": unsigned(cookie), "expires_at": expiry_of(cookie)})


def is_signed_out(backend: Backend, cookie: str) -> bool:
    with backend.database() as db:
        return bool(scalar(db, SQL["is_signed_out"], {"sign_in": unsigned(cookie)}))
