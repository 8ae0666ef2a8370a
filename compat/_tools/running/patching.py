"""Replace an attribute for as long as the program runs."""

from contextlib import ExitStack


def patch(running: ExitStack, owner: object, name: str, value: object) -> None:
    if isinstance(owner, type) and name not in vars(owner):
        running.callback(delattr, owner, name)
    else:
        running.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
