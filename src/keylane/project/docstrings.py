"""Splits a docstring in Google, NumPy or Sphinx style into its description and parameter notes."""

import docstring_parser


def read_docstring(text: str) -> tuple[str, dict[str, str]]:
    try:
        parsed = docstring_parser.parse(text)
    except docstring_parser.ParseError:
        return text, {}
    notes = {each.arg_name: each.description for each in parsed.params if each.description}
    if not parsed.params:
        return text, notes
    parts = [(parsed.description or "").strip()]
    if parsed.returns and parsed.returns.description:
        parts.append(f"Returns: {parsed.returns.description}")
    return "\n\n".join(filter(None, parts)), notes
