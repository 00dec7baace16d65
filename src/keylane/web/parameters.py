"""Refusing a query parameter that a route would ignore, which would give a wrong answer."""

from collections import Counter

from fastapi import Request
from fastapi.exceptions import RequestValidationError


def refuse_unknown_parameters(request: Request) -> None:
    if not request.query_params:
        return
    name = request.scope["route"].name
    [known] = [
        [each["name"] for each in route.get("parameters", ()) if each["in"] == "query"]
        for methods in request.app.openapi()["paths"].values()
        for route in methods.values()
        if route["operationId"] == name
    ]
    for given, times in Counter(each for each, _ in request.query_params.multi_items()).items():
        if given not in known:
            cause = f"no such parameter. This route takes {', '.join(known) or 'none'}"
        elif times > 1:
            cause = f"given {times} times, and only one can count"
        else:
            continue
        raise RequestValidationError([{"loc": ("query", given), "msg": cause}])
