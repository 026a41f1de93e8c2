"""Text from a run's folder, on its way to a terminal."""


def printable(text: str) -> str:
    """With control characters spelt out, so that a stranger's cannot steer the terminal."""
    return (
        text
        if text.isprintable()
        else "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)
    )
