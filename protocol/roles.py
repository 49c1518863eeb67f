"""Roles and grants: who may touch what."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from remit.protocol.base import Message
from remit.protocol.errors import suggest

Patterns = tuple[str, ...]
ARTIFACT = "artifact:"
"""Before a pattern, it says that this is for kinds of artifact alone, and for no tool or resource."""


class PatternKind(str):
    """The kind of a note on which a topology's pattern rests. Every role receives it."""

    __slots__ = ()


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a glob matches, whatever the letter case."""
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)


def is_for_artifacts(pattern: str) -> bool:
    return pattern.lower().startswith(ARTIFACT)


def _as_kinds(patterns: Patterns | None) -> Patterns:
    return tuple(each[len(ARTIFACT) :] if is_for_artifacts(each) else each for each in patterns or ())


class _Authored(Message):
    """Written by people, so a misspelt key is answered with the nearest right one."""

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, data: Any) -> Any:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data if isinstance(data, dict) else ():
            if key not in known and key not in cls.model_fields:
                raise ValueError(f"{cls.__name__} has no key {key!r}. {suggest(str(key), known)}")
        return data


class Permit(_Authored):
    """Globs over tool names, the resources that tools declare, and artifact kinds.

    With neither `may_read` nor `may_write`, all that `must_not` leaves is allowed. With either, only what they list.
    """

    may_read: Patterns | None = None
    may_write: Patterns | None = None
    must_not: Patterns = ()

    def allows(self, name: str, reads: Patterns, writes: Patterns | None) -> bool:
        if any(matches(touched, self.must_not) for touched in (name, *reads, *(writes or ()))):
            return False
        if self.may_read is None and self.may_write is None:
            return True
        writable = self.may_write or ()
        readable = (*(self.may_read or ()), *writable)
        if matches(name, writable):
            return True
        if writes is None:
            # What it does is undeclared, so no glob can vouch that it only reads; its exact name can.
            return name in readable
        if not writes and matches(name, readable):
            return True
        return (
            bool(reads or writes)
            and all(matches(resource, readable) for resource in reads)
            and all(matches(resource, writable) for resource in writes)
        )

    def allows_artifact(self, kind: str, writing: bool) -> bool:
        if matches(kind, _as_kinds(self.must_not)):
            return False
        if self.may_read is None and self.may_write is None:
            return True
        return matches(kind, _as_kinds(self.may_write)) or (not writing and matches(kind, _as_kinds(self.may_read)))


class Grant(Message):
    """Every permit met on the way down the task tree. All must agree, so a grant can only narrow."""

    permits: tuple[Permit, ...] = ()

    def narrowed(self, permit: Permit | None) -> "Grant":
        return self if permit is None or permit in self.permits else Grant(permits=(*self.permits, permit))

    def allows(self, name: str, reads: Patterns = (), writes: Patterns | None = None) -> bool:
        """Whether the tool `name` may run. `writes=None` means that it does not say what it changes."""
        return not self.permits or all(permit.allows(name, reads, writes) for permit in self.permits)

    def may_read(self, kind: str) -> bool:
        return not self.permits or all(permit.allows_artifact(kind, False) for permit in self.permits)

    def may_write(self, kind: str) -> bool:
        return not self.permits or all(permit.allows_artifact(kind, True) for permit in self.permits)


class Completion(_Authored):
    """What must hold before the actor's answer counts.

    `schema` is a pydantic model, a JSON schema, or the name of the actor's output type. `required_evidence` lists kinds
    of artifact; the name of a tool stands for a successful call of it.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    output_schema: str | dict[str, Any] | None = Field(default=None, alias="schema")
    required_evidence: Patterns = ()

    @field_validator("output_schema", mode="before")
    @classmethod
    def _schema_of_model(cls, value: Any) -> Any:
        return value.model_json_schema() if isinstance(value, type) and issubclass(value, BaseModel) else value


class Role(_Authored):
    """An actor's remit. `may_delegate` is the ceiling of its children; unset, that is what it may use itself."""

    role_id: str = Field(min_length=1)
    purpose: str = ""
    receives: Patterns | None = None
    may_read: Patterns | None = None
    may_write: Patterns | None = None
    must_not: Patterns = ()
    may_delegate: Permit | None = None
    completion: Completion | None = None
    escalates_when: Patterns = ()

    def own_grant(self, ceiling: Grant) -> Grant:
        return ceiling.narrowed(Permit(may_read=self.may_read, may_write=self.may_write, must_not=self.must_not))

    def delegated_grant(self, ceiling: Grant) -> Grant:
        if self.may_delegate is None:
            return self.own_grant(ceiling)
        return ceiling.narrowed(self.may_delegate).narrowed(Permit(must_not=self.must_not))

    def takes(self, kind: str) -> bool:
        """Whether a contract may carry in a note or an artifact of this kind."""
        return self.receives is None or isinstance(kind, PatternKind) or matches(kind, _as_kinds(self.receives))


EVERYTHING = Grant.model_construct(permits=())
