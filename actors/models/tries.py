"""One call of a model that has to wait: for a place, for its next attempt, or for a model that is down."""

import asyncio
import logging
import random
from contextlib import suppress
from math import inf

from remit.actors.models.base import Model, ModelError, Request, Trouble
from remit.actors.models.health import SLOW_FAILURE_SECONDS, Health
from remit.actors.models.limiter import Limiter

LONGEST_WAIT = 300.0
"""The longest single wait that is taken for a server, unless `Retries(seconds=)` allows more."""
# The attempts and seconds of a call with no `Retries`. There is less reason to wait if another model can answer.
BEFORE_A_FALLBACK, FOR_THE_LAST_MODEL = (6, 5.0), (10, LONGEST_WAIT)
_DOUBLINGS = 4
_MOMENT = 0.001
_SKIPPED = "It is skipped until it answers a probe."

log = logging.getLogger("remit.models")


class Tries:
    def __init__(
        self, model: Model, request: Request, limiter: Limiter, ailing: dict[int, Health], first_delay: float
    ) -> None:
        self._model, self._request, self._limiter, self._ailing = model, request, limiter, ailing
        self._loop, self._first_delay = asyncio.get_running_loop(), first_delay
        self._most_attempts, self._seconds = _limits_of(request)
        self._longest_wait = LONGEST_WAIT if self._seconds == inf else max(LONGEST_WAIT, self._seconds)
        self._deadline = inf if request.deadline is None else request.deadline
        self._trouble = request.trouble or Trouble()
        self._probed: Health | None = None
        self._next_probe_in: float | None = None

    async def enter(self) -> None:
        """Return with a place in the limiter, for the next attempt. Raises if there is to be none."""
        limiter = self._limiter
        while True:
            if (health := self._health_if_down()) is not None:
                await self._wait_while_down(health)
            try:
                if limiter.enter():
                    return
                if limiter.window == 0:
                    self._refuse_long_pause()
                    self._announce_pause()
                if await limiter.wait(self._request.run_id):
                    if self._probed is not None or self._health_if_down() is None:
                        return
                    limiter.leave()  # It went down as this call was given its place.
            except BaseException:
                self.end_probe()
                raise
            self.end_probe()

    def _health_if_down(self) -> Health | None:
        health = self._ailing.get(id(self._model))
        return health if health is not None and health.is_down else None

    def _refuse_long_pause(self) -> None:
        name, until = self._model.name, self._limiter.paused_until
        if until > self._deadline:
            raise ModelError(f"{name} is overloaded until after the deadline.", overloaded=True)
        # Only its own model's trouble uses up a call's patience.
        if (health := self._ailing.get(id(self._model))) is not None and until > self._patience_ends():
            raise _given_up(ModelError(health.error, overloaded=True), self._out_of_patience)

    def _announce_pause(self) -> None:
        """For a call that another's failure holds up. One that failed itself has announced its wait already."""
        if not self._trouble.attempts and (seconds := self._limiter.paused_until - self._loop.time()) > 0:
            # The model may have answered another call since, or the failure was another model's.
            health = self._ailing.get(id(self._model))
            self._announce("Its endpoint is overloaded." if health is None else health.error, seconds)

    async def _wait_while_down(self, health: Health) -> None:
        """Return when the model is well, or this call is to probe it. A probe that fails is an attempt for all."""
        seen, is_announced = health.failed_probes, False
        while health.is_down:
            self._trouble.attempts, seen = self._trouble.attempts + health.failed_probes - seen, health.failed_probes
            if self._trouble.attempts >= self._most_attempts:
                raise self._down(health, f"Gave up after {self._trouble.attempts} attempts.")
            if health.is_probe_due and not (health.probes_in_flight and self._request.has_fallback):
                self._probed = health
                return health.begin_probe()
            if self._request.has_fallback:
                raise self._down(health, _SKIPPED)
            if health.next_probe > self._deadline and not health.probes_in_flight:
                raise self._down(health, "Its next probe comes after the deadline.")
            if not is_announced:
                is_announced = True
                self._announce(health.error, 0 if health.probes_in_flight else health.next_probe - self._loop.time())
            ends = self._patience_ends()
            with suppress(TimeoutError):
                async with asyncio.timeout_at(None if ends == inf else ends):
                    await health.changed()
                    continue
            raise self._down(health, f"Gave up after {self._seconds:g} s.")

    def back_off(self, error: ModelError, began: float | None) -> float:
        """How long to wait after an attempt that failed. Raises if there is to be no other.

        `began` is given if the attempt's time was wasted: no reply began, and a fallback could have answered.
        """
        health = self._ailing.get(id(self._model))
        if not error.transient:
            if health is not None:
                health.recover()  # It has answered, and the fault is with the request or the key.
            raise error
        self._trouble.attempts += 1
        if self._trouble.since is None:
            self._trouble.since = began
        asked, ends = error.retry_after or 0.0, self._patience_ends()
        health = health or Health(self._model, self._limiter, self._ailing)
        doublings = self._trouble.attempts - 1 if self._probed is None else self._probed.failed_probes + 2
        delay = max(asked, self._first_delay * 2 ** min(doublings, _DOUBLINGS) * random.uniform(1, 1.5))
        request = self._request
        which = request.run_id, request.agent, hash(request.last_text)
        is_slow = began is not None and self._loop.time() - began >= SLOW_FAILURE_SECONDS
        health.note_failure(which, str(error), min(delay, LONGEST_WAIT), is_slow)
        if self._probed is not None:
            self._next_probe_in = min(delay, LONGEST_WAIT)
        if delay > self._longest_wait:
            longest = f"the longest that is taken is {self._longest_wait:.0f} s"
            raise _given_up(error, f"The server asks for a wait of {delay:.0f} s; {longest}.")
        if error.overloaded and not health.is_down:
            self._limiter.pause(delay)
        if self._trouble.attempts >= self._most_attempts:
            raise _given_up(error, f"Gave up after {self._trouble.attempts} attempts.")
        if health.is_down:
            if request.has_fallback:
                raise self._down(health, _SKIPPED)
            return 0.0  # It now waits with all the others.
        now = self._loop.time()
        if now + delay > self._deadline:
            raise _given_up(error, f"A wait of {delay:.1f} s for the next attempt would pass the deadline.")
        if now + max(asked, _MOMENT) >= ends:
            raise _given_up(error, self._out_of_patience)
        self._announce(str(error), delay := min(delay, ends - now))
        return delay

    def end_probe(self) -> None:
        """Call after each attempt, however it ended."""
        if self._probed is not None:
            self._probed.end_probe(self._next_probe_in)
            self._probed = self._next_probe_in = None

    def _patience_ends(self) -> float:
        """It is counted from the call's first trouble, so a long reply that breaks off is still tried again."""
        if self._trouble.since is None:
            self._trouble.since = self._loop.time()
        return self._trouble.since + self._seconds

    @property
    def _out_of_patience(self) -> str:
        return f"Gave up, since the next attempt would not come within {self._seconds:g} s."

    def _announce(self, error: str, seconds: float) -> None:
        log.info("Trying again in %.1f s after: %s", seconds, error)
        if self._request.on_retry is not None:
            self._request.on_retry(self._model.name, error, float(seconds))

    def _down(self, health: Health, reason: str) -> ModelError:
        return ModelError(f"{self._model.name} is down: {health.error.rstrip('.')}. {reason}", transient=True)


def _limits_of(request: Request) -> tuple[float, float]:
    if (retries := request.settings.retries) is None or not retries.given():
        return BEFORE_A_FALLBACK if request.has_fallback else FOR_THE_LAST_MODEL
    return retries.attempts or inf, inf if retries.seconds is None else retries.seconds


def _given_up(error: ModelError, reason: str) -> ModelError:
    message = f"{str(error).rstrip('.')}. {reason}"
    return ModelError(message, transient=True, overloaded=error.overloaded, retry_after=error.retry_after)
