"""Filling the templates. Everything is escaped unless it is made here."""

import hashlib
from base64 import b64encode
from importlib.resources import files

import jinja2
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from keylane.journal.usage import dollars
from keylane.messages.verdicts import NEEDS_PERSON, NO_WORKER
from keylane.web import formats
from keylane.web.address import Address

_STATIC = {
    path.name: path.read_text("utf-8") for path in (files("keylane.web") / "static").iterdir()
}


def _others(suffix: str) -> str:
    names = [name for name in sorted(_STATIC) if name.endswith(suffix)]
    return "".join(_STATIC[name] for name in names if name != f"dashboard{suffix}")


# The common styles come first, and the script that starts everything last.
_STYLE = _STATIC["dashboard.css"] + _others(".css")
_SCRIPT = '"use strict";\n' + _others(".js") + _STATIC["dashboard.js"]
ASSETS = {
    "dashboard.css": (_STYLE, "text/css"),
    "dashboard.js": (_SCRIPT, "text/javascript"),
    "icon.svg": (_STATIC["icon.svg"], "image/svg+xml"),
}

# Assets need a token like everything else, so the sign-in page carries the styles itself.
SIGN_IN_STYLE_HASH = f"sha256-{b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()}"

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("keylane.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=formats.visible,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "age": formats.age,
    "clip": formats.clip,
    "dollars": dollars,
    "json": formats.as_json,
    "label": formats.label,
    "number": formats.number,
    "short_ids": formats.short_ids,
    "short_span": formats.short_span,
    "span": formats.span,
    "stamp": formats.stamp,
}
_templates.globals |= {
    "chart": formats.chart,
    "link": formats.link,
    "needs_person": NEEDS_PERSON,
    "no_worker": NO_WORKER,
    "style": Markup(_STYLE),
}
# The macros that every template may use.
_MACROS = {"p": "parts", "decide": "decisions", "act": "actions", "health": "health"}
for _name, _file in _MACROS.items():
    _templates.globals[_name] = _templates.get_template(f"macros/{_file}.html").module


def render(request: Request, template: str, status: int = 200, /, **values: object) -> Response:
    page = _templates.get_template(f"{template}.html")
    shared = {
        "who": request.state.caller,
        "environment": request.state.environment,
        "here": Address(request.scope["path"], request.query_params.multi_items()),
    }
    return HTMLResponse(page.render(shared | values), status)
