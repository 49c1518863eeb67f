"""What `remit demo` can play. The first is the default."""

from typing import NamedTuple


class Demo(NamedTuple):
    """`module` has `async def play(args) -> bool`, which says whether all went as it should."""

    module: str
    summary: str


DEMOS = {
    "desk": Demo("remit.demos.desk.play", "a support desk of peers that hand off to each other"),
}
