"""Users' text, made safe for a terminal or a log line."""


def printable(text: str) -> str:
    """The text on one line, with control characters and other invisible ones as escapes."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
