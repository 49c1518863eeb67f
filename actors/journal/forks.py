"""What a forked child does with the systems and journals that were open in its parent: it leaves them alone.

Their threads are gone there, and their connections, locks and sockets are still the parent's.
"""

import asyncio
import os
import threading
import time
from weakref import WeakKeyDictionary

from remit.protocol.errors import Closed

_open: WeakKeyDictionary[object, asyncio.AbstractEventLoop] = WeakKeyDictionary()
inherited_loops: set[asyncio.AbstractEventLoop] = set()
"""The loops on which something was open in the process that this one was forked from."""
_threads_at_closing: set[int | None] = set()
"""The operating system's ids of the threads that ran when something was closed, and may have ended with it."""


def note_open(resource: object) -> None:
    """Call on its loop, before it is opened."""
    refuse_if_inherited(_open.get(resource))
    _open[resource] = asyncio.get_running_loop()


def note_closed(resource: object) -> None:
    global _threads_at_closing
    _open.pop(resource, None)
    _threads_at_closing = _running_threads() | set(filter(_exists, _threads_at_closing))


def loop_of(resource: object) -> asyncio.AbstractEventLoop | None:
    return _open.get(resource)


def refuse_if_inherited(loop: asyncio.AbstractEventLoop | None) -> None:
    if loop in inherited_loops:
        raise Closed(
            "this system or journal was open when the process forked, so only the parent can use it. Open it after "
            'the fork, or start the child with multiprocessing\'s "spawn" method.'
        )


def _running_threads() -> set[int | None]:
    return {thread.native_id for thread in threading.enumerate()}


def _exists(thread_id: int | None) -> bool:
    return os.path.exists(f"/proc/self/task/{thread_id}")


def _let_threads_finish() -> None:
    """Before Python 3.13, `join` returns while C libraries still clean up after the thread.

    OpenSSL holds a lock for that. A child that was forked meanwhile would wait for it for ever.
    """
    ended, give_up = _threads_at_closing - _running_threads(), time.monotonic() + 1
    while any(map(_exists, ended)) and time.monotonic() < give_up:
        time.sleep(0.001)


def _leave_to_the_parent() -> None:
    if not (loops := set(_open.values()) - inherited_loops):
        return
    import ctypes

    inherited_loops.update(loops)
    # It is never freed, not even at exit, where a connection would be closed or a transaction rolled back.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([[*_open], [_emptied(loop) for loop in loops]]))


def _emptied(loop: asyncio.AbstractEventLoop) -> object:
    """Take all of the parent's work off a loop, and give it.

    A child that exits from inside `asyncio.run` cancels every task, runs the loop until they have cleaned up, and
    takes its sockets out of a selector that it shares with the parent.
    """
    tasks, state = asyncio.all_tasks(loop), {}
    for task in tasks:
        asyncio._unregister_task(task)
    if isinstance(loop, asyncio.SelectorEventLoop) and not loop.is_closed():
        state = vars(loop).copy()
        asyncio.SelectorEventLoop.__init__(loop)
        # The turn of the loop in which the fork was made has counted its callbacks.
        for _ in state["_ready"]:
            loop.call_soon(int)
    return tasks, state


os.register_at_fork(before=_let_threads_finish, after_in_child=_leave_to_the_parent)
