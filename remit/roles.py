"""Roles written in YAML."""

import os

from pydantic import ValidationError

from remit.actors.documents import DocumentError, read_document
from remit.actors.output import explain
from remit.protocol.roles import Role


def load_role(path: str | os.PathLike[str]) -> Role:
    """The role in a YAML file, or in a Markdown file's front matter. An error names the file and the line."""
    document = read_document(path)
    try:
        return Role.model_validate(document.fields)
    except ValidationError as error:
        first = error.errors()[0]
        given = first["input"] if isinstance(first["input"], dict) else ()
        misspelt = [key for key in given if f"no key {key!r}" in first["msg"]]
        line = document.line_of(*first["loc"], *misspelt[:1])
        raise DocumentError(path, line, explain(error).replace("Value error, ", "")) from error
