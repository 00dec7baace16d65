"""Refusing a query parameter that a route would ignore, which would give a wrong answer."""

from collections import Counter

from fastapi import Request
from fastapi.exceptions import RequestValidationError


async def refuse_unknown_parameters(request: Request) -> None:
    known = [
        name
        for each in request.scope["route"].dependant.query_params
        # A model stands for its fields.
        for name in getattr(each.field_info.annotation, "model_fields", [each.alias])
    ]
    for given, times in Counter(each for each, _ in request.query_params.multi_items()).items():
        if given not in known:
            cause = f"no such parameter. This route takes {', '.join(known) or 'none'}"
        elif times > 1:
            cause = f"given {times} times, and only one can count"
        else:
            continue
        raise RequestValidationError([{"loc": ("query", given), "msg": cause}])
