"""Most hooks never wait. To spare them what only a wait needs, their coroutines are begun with `send(None)`."""

from collections.abc import Callable, Coroutine, Generator
from types import coroutine
from typing import Any, TypeVar

T = TypeVar("T")


@coroutine
def rest_of(work: Coroutine[Any, Any, T], awaited: Any, on_wait: Callable[[], None] | None) -> Generator[Any, Any, T]:
    """Await the rest of a coroutine whose `send` gave `awaited`. `on_wait` is called before each of its waits."""
    try:
        while True:
            try:
                if on_wait is not None:
                    on_wait()
                sent = yield awaited
            except BaseException as error:
                awaited = work.throw(error)
            else:
                awaited = work.send(sent)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
