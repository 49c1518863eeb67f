"""What a group of peers remembers, and what of that a new owner is told."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from remit.protocol.messages import Media, Note

Said = list[Note | Media | str]
"""Notes of what was said, each followed by its attachments, and a peer's names wherever its turn ended.

Those are today's and then its former ones, with spaces between, so that code from before a renaming knows the peer too.
"""

MOST_ATTACHMENTS = 10


def opening(messages: Iterable[Mapping[str, str]], entry: str) -> Said:
    """Plain messages, as if the entry had had those turns."""
    return [Note(source="user" if each["role"] == "user" else entry, text=each["content"]) for each in messages]


def unseen_by(owner: Sequence[str], said: Said, request: Note) -> tuple[list[Note], list[tuple[Note, Media]]]:
    """The notes since the owner's last turn, less the request; and their attachments, each with its message.

    `owner` has all the names that it has had.
    """
    notes: list[Note] = []
    attached: list[tuple[Note, Media]] = []
    files: tuple[Media, ...] = ()
    names = set(owner)
    entry: Any
    for entry in reversed(said):
        if type(entry) is not Note and isinstance(entry, str):
            if entry in names or (" " in entry and not names.isdisjoint(entry.split())):
                break
        elif type(entry) is Media:
            files = (entry, *files)
        elif entry is request:
            files = ()
        else:
            notes.append(entry)
            if files:
                attached[:0], files = [(entry, item) for item in files], ()
    notes.reverse()
    return notes, attached


def travelling(attached: Sequence[tuple[Note, Media]], told: Sequence[Note]) -> tuple[list[Media], list[Note]]:
    """The newest attachments of the messages that are `told`, and a note if any are left out."""
    files = [item for message, item in attached if message in told]
    if (left_out := len(files) - MOST_ATTACHMENTS) <= 0:
        return files, []
    text = f"[{left_out} older attachments are left out. Ask for one again if you need it.]"
    return files[left_out:], [Note(source=attached[0][0].source, text=text)]
