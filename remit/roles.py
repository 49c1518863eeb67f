"""Roles written in YAML."""

import os
from typing import Any

from pydantic import ValidationError

from remit.actors.core.output import explain
from remit.actors.tools.documents import Document, DocumentError, read_document
from remit.protocol.roles import Role


def load_role(path: str | os.PathLike[str]) -> Role:
    """The role in a YAML file, or in a Markdown file's front matter. An error names the file and the line."""
    document = read_document(path)
    try:
        return Role.model_validate(filled_in(document, document.fields))
    except ValidationError as error:
        first = error.errors()[0]
        given = first["input"] if isinstance(first["input"], dict) else ()
        misspelt = [key for key in given if f"no key {key!r}" in first["msg"]]
        line = document.line_of(*first["loc"], *misspelt[:1])
        raise DocumentError(path, line, explain(error).replace("Value error, ", "")) from error


def filled_in(document: Document, fields: dict[str, Any], *place: str | int) -> dict[str, Any]:
    """A role's fields without the empty ones. An empty limit looks like "nothing", and would mean "anything"."""
    for key in ("receives", "may_read", "may_write", "may_delegate"):
        if key in fields and fields[key] is None:
            raise document.error(
                "this is empty. List what is allowed, write [] for nothing, or remove it.", *place, key
            )
    if isinstance(passed_on := fields.get("may_delegate"), dict):
        fields = fields | {"may_delegate": filled_in(document, passed_on, *place, "may_delegate")}
    return {key: value for key, value in fields.items() if value is not None}
