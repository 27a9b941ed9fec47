"""Other people's text, made safe to show."""


def printable(text: str) -> str:
    """Keep it to one line, and keep it from steering the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
