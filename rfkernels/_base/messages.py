"""Messages that have one wording for Python and another for the command line."""


class Message(str):
    """The Python wording. An f-string keeps only that, so join messages with `compose`."""

    shell: str


def worded(python: str, shell: str) -> Message:
    message = Message(python)
    message.shell = shell
    return message


def option(name: str, value: object) -> Message:
    """A setting that has a flag: ``query='all'``, or ``--query all``."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return worded(f"{name}={value}", f"--{flag}" if value else f"--no-{flag}")
    spelt = f"{value:g}" if isinstance(value, float) else str(value)
    return worded(f"{name}={repr(value) if isinstance(value, str) else spelt}", f"--{flag} {spelt}")


def compose(template: str, *parts: object) -> Message:
    """``template.format(*parts)`` in both wordings. Users' text must go in `parts`."""
    return worded(template.format(*parts), template.format(*map(in_shell, parts)))


def in_shell(part: object) -> object:
    """The command line's wording of a message, error or warning. Other values stay as they are."""
    text = part.args[0] if isinstance(part, BaseException) and part.args else part
    return text.shell if isinstance(text, Message) else part
