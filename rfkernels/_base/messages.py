"""Messages that have one wording for Python and another for the command line."""

from collections.abc import Callable
from typing import SupportsInt

from rfkernels.exceptions import InputError


class Message(str):
    """The Python wording. An f-string keeps only that, so join messages with `compose`."""

    shell: str  # A template, if there are `parts`.
    parts: tuple[object, ...] = ()
    argument: str | None = None
    sample: int | None = None
    is_token: bool = False  # Whether samples are numbered by the rows of a `PerToken`.

    def __reduce__(self) -> tuple[object, ...]:
        return worded, (str(self), in_shell(self))  # Its parts need not be picklable.


class SampleName(Message):
    """The words that name a sample. The command line adds the id that its user knows."""

    sample: int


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


def token_rows(batch: str) -> Message:
    """The name of a `PerToken`, for a message that calls its samples sequences."""
    name = worded(f"{batch} (a PerToken, so that is its row)", batch)
    name.is_token = True
    return name


def sample_name(number: SupportsInt, batch: str = "", word: str = "sequence") -> SampleName:
    """A sample's name, as in "sequence 3 of X". It gives an error `sample` and `argument`."""
    text = compose("{} {} of {}" if batch else "{} {}", word, number, batch)
    name = SampleName(text)
    name.shell, name.argument = str(in_shell(text)), str(in_shell(batch)) or None
    name.sample, name.is_token = int(number), getattr(batch, "is_token", False)
    return name


def compose(template: str, *parts: object) -> Message:
    """``template.format(*parts)`` in both wordings. Users' text must go in `parts`.

    It takes each field from the first message or error among the parts that has it.
    """
    message = worded(template.format(*parts), template if parts else template.format())
    message.parts = parts
    for part in parts:
        if isinstance(part, Message | Exception) and message.sample is None:
            message.argument = message.argument or getattr(part, "argument", None)
            message.sample = getattr(part, "sample", None)
    return message


def restated(
    error: ValueError, message: str, category: type[ValueError] = InputError
) -> ValueError:
    """An error like `error` with a longer message. Another library's gets `category`."""
    return (type(error) if hasattr(error, "argument") else category)(message)


def in_shell(part: object, name: Callable[[SampleName], str] | None = None) -> object:
    """The command line's wording of a message, error or warning. Other values stay as they are."""
    text = part.args[0] if isinstance(part, BaseException) and part.args else part
    if not isinstance(text, Message):
        return part
    if name and isinstance(text, SampleName):
        return name(text)
    return text.shell.format(*(in_shell(p, name) for p in text.parts)) if text.parts else text.shell
