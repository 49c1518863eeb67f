"""Parked runs whose handlers are kept in memory, so that an answer resolves a future and nothing is replayed."""

from collections import OrderedDict

from remit.actors.runs.attempt import Attempt


class WarmRuns:
    """Past `limit`, the run that has waited longest is dropped. It is replayed when it is next answered.

    Runs that wait inside an effect go last, since an effect that is cut off needs a person's word to be entered again.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._plain: OrderedDict[str, Attempt] = OrderedDict()
        self._inside_effects: OrderedDict[str, Attempt] = OrderedDict()

    def keep(self, attempt: Attempt) -> None:
        (self._inside_effects if attempt.effects else self._plain)[attempt.id] = attempt
        if len(self._plain) + len(self._inside_effects) > self._limit:
            (self._plain or self._inside_effects).popitem(last=False)[1].end()

    def get(self, run_id: str) -> Attempt | None:
        return self._plain.get(run_id) or self._inside_effects.get(run_id)

    def take(self, run_id: str) -> Attempt | None:
        return self._plain.pop(run_id, None) or self._inside_effects.pop(run_id, None)

    def drop(self, run_id: str) -> None:
        if (attempt := self.take(run_id)) is not None:
            attempt.end()

    def drop_all(self) -> None:
        for run_id in [*self._plain, *self._inside_effects]:
            self.drop(run_id)
