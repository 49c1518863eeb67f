"""Most hooks never wait. To spare them what only a wait needs, their coroutines are begun with `send(None)`."""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from contextvars import Context
from types import coroutine
from typing import Any, TypeVar

T = TypeVar("T")


@coroutine
def rest_of(work: Coroutine[Any, Any, T], awaited: Any, on_wait: Callable[[], None] | None) -> Generator[Any, Any, T]:
    """Await the rest of a coroutine whose `send` gave `awaited`. `on_wait` is called before each of its waits."""
    go_on: Callable[[Any], Any]
    try:
        while True:
            try:
                if on_wait is not None:
                    on_wait()
                go_on, given = work.send, (yield awaited)
            except BaseException as error:
                go_on, given = work.throw, error
            awaited = go_on(given)  # Not in the `except` block, or its code would seem to be handling that error.
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]


def task_if_it_pauses(work: Coroutine[Any, Any, T], *, loop: Any, context: Context, name: str) -> asyncio.Future[T]:
    """For a coroutine whose first wait, if it has any, is `sleep(0)`. Only what follows that needs a task."""
    result: asyncio.Future[T] = asyncio.Future(loop=loop)
    try:
        awaited = context.run(work.send, None)
    except StopIteration as done:
        result.set_result(done.value)
    except Exception as error:
        result.set_exception(error)
    else:
        assert awaited is None, "only a bare pause can be handed to a task"
        return asyncio.Task(work, loop=loop, context=context, name=name)
    return result
