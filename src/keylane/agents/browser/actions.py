"""What `web_browser_act` can do. Whatever can be checked is checked before anything is done."""

import re
from collections.abc import Awaitable, Callable
from functools import partial

from playwright.async_api import Error, Locator, Page

from keylane.errors import PermanentError

READY_MS = 10_000  # for an element to become visible, still and uncovered
# No shortcuts: the clipboard, for one, is shared by every run.
KEYS = (
    *("Enter", "Tab", "Escape", "Space", "Backspace", "Delete", "Home", "End"),
    *("PageUp", "PageDown", "ArrowUp", "ArrowDown", "ArrowLeft", "ArrowRight"),
)
_REFERENCE = re.compile(r"\W*(?:ref=)?((?:f\d+)?e\d+)\W*")
_OPTIONS = "list => [...list.options].filter(o => !o.disabled).map(o => [o.value, o.label])"
# A field of the same type refuses or empties the same values as the real one.
_ACCEPTS_VALUE = """(field, value) => {
    if (field.tagName != 'INPUT') return field.tagName != 'SELECT';
    if (/checkbox|radio|file|button|submit|reset|image/.test(field.type)) return false;
    const trial = Object.assign(document.createElement('input'), {type: field.type, value});
    return !/number|date|time|month|week|color/.test(field.type) || trial.value == value.trim();
}"""

ReadyAction = Callable[[], Awaitable[object]]


async def prepare(page: Page, action: str, target: str, value: str) -> ReadyAction:
    """The action, ready to be done. If it cannot be, this raises `PermanentError`."""
    try:
        return await _check_action(await _element(page, target), action, value)
    except Error:
        raise _refused(
            f"{target} cannot take a {action} now: it is hidden, disabled, covered or of another "
            "kind. Call web_browser_observe to see the page"
        ) from None


async def _element(page: Page, target: str) -> Locator:
    if reference := _REFERENCE.fullmatch(target):
        element = page.locator(f"aria-ref={reference[1]}")
        if await element.count():
            return element
    raise _refused(
        f"The page has no element {target!r}. Call web_browser_observe, and use one of its "
        "references, such as e5"
    )


async def _check_action(element: Locator, action: str, value: str) -> ReadyAction:
    await element.scroll_into_view_if_needed(timeout=READY_MS)
    match action:
        case "fill":
            if not (await element.is_editable() and await element.evaluate(_ACCEPTS_VALUE, value)):
                raise _refused("That element cannot be filled with this value")
            return partial(element.fill, value)
        case "select":
            await element.click(trial=True, timeout=READY_MS)
            return partial(element.select_option, await _option(element, value))
        case "press":
            if value not in KEYS:
                raise _refused(f"The value must be one of {', '.join(KEYS)}")
            return partial(element.press, value)
        case "check" | "uncheck":
            await element.set_checked(action == "check", trial=True, timeout=READY_MS)
            return partial(element.set_checked, action == "check")
        case "hover":
            await element.hover(trial=True, timeout=READY_MS)
            return element.hover
        case _:
            await element.click(trial=True, timeout=READY_MS)
            return element.click


async def _option(element: Locator, wanted: str) -> str:
    for option in await element.evaluate(_OPTIONS):
        if wanted in option:
            return str(option[0])
    raise _refused(f"That list has no option {wanted!r}")


def _refused(why: str) -> PermanentError:
    return PermanentError(f"{why}. Nothing was done.")
