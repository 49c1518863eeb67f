from remit import Hook


def hook(**methods):
    """A hook whose methods are these functions, which take no `self`."""
    own = {name: staticmethod(method) if callable(method) else method for name, method in methods.items()}
    return type("Policy", (Hook,), own)()


def raising(error):
    def method(*arguments):
        raise error

    return method


async def all_that_is_kept(system):
    journal = system.journal
    records = [await journal.records(run.id) for run in await journal.runs()]
    histories = [await journal.histories(each.id) for each in await journal.conversations()]
    return repr([await journal.runs(), await journal.conversations(), records, histories])


async def streamed_by(run, actor=None):
    events = [event async for event in run.events()]
    return "".join(event.text for event in events if event.kind == "text_delta" and actor in (None, event.actor))
