"""The ids of steps. An id is a path, such as `0.2.1`: the first step under the second step of the run's root task.

A part is a number, a key that a handler chose, or one of the runtime's own, which is a letter and perhaps a number:

    a    a tool call's approval             n1   a branch's place in a race
    b1   room lent to a pinned model call   o1   a change of owner
    c    a caveat on an effect or summary   p    a contract that went to a pinned pool
    e    a tool call's evidence             r1   a contract's retry
    f1   a fallback from a model            s    the caveat for steering that nobody heard
    g    what hooks do round a step         t    a task's deadline
    h    the steering before a model call   u1   the question about an effect in doubt
    i    an instruction                     v1   a change of `ctx.state`
    k1   a compaction before a model call   w    the caveat for what a role withheld
    l    the listing of tools after a wait  z    the final call of a reply
    m    the budget of a spawned run        x1   the hooks before a call that is sent again
    j1   a hosted call in a reply           m1   the bills of a model call's failed tries
    q    a reply's citations                y1   a caveat on a model call

A part that begins `v~` is one read or write of the state, `when~NAME` is a tool's condition, `patch~` begins
a verdict of `ctx.patched`, and `lost~` the caveat for a history that has no place. `passed~` names the hooks that a
call had passed when its approval was asked for.
A handoff's edge keys its condition as `when-TARGET`, and a refusal as `refused`.
`3-2` is the second thing that was asked for in place 3, by an effect that was entered again and had read other data.
"""

import re
from collections.abc import Iterable

START = "d"
"""The timer of a run that is to start later."""
APPROVAL = ".a"
"""After a tool call's id, that of its approval."""
TYPED = ".typed~"
"""After a step's id, that of the record of its answer: a list of the text, and the value that this was made of."""
HIDDEN = ".hidden~"
"""After a model call's id, that of the record of its calls of tools that a hook had taken out of the request."""
IN_DOUBT = "!unknown"
"""The key of a history that all agents of a conversation share. `core/doubts.py` says what it holds."""
_KEY = r"(?![a-z]\d{0,9}$)[a-zA-Z][a-zA-Z0-9_-]{1,199}"


def is_key(part: object) -> bool:
    return isinstance(part, str) and re.fullmatch(_KEY, part) is not None


def is_in_compaction(step: str) -> bool:
    """Whether the step is part of summarising a history before a model call."""
    return re.search(r"\.k\d\b", step) is not None


def paths_above(step: str) -> Iterable[str]:
    """The step's own id, then each one that it lies under."""
    while step:
        yield step
        step = step.rpartition(".")[0]


def tree_order(step: str) -> list[str]:
    """A key for sorting ids."""
    return [part.zfill(9) for part in step.split(".")]
