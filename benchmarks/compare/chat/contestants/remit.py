"""Remit, through public names and with its defaults. Every step is committed to SQLite."""

import remit
from benchmarks.compare.chat.script import FRONT_INSTRUCTION, INSTRUCTION, Chat, Turn, lookup
from remit import Agent, System


def orders() -> Agent:
    return Agent("orders", INSTRUCTION, tools=[lookup])


def system_of(root, chat: Chat) -> System:
    if chat.vendor == "anthropic":
        model = remit.AnthropicModel(chat.model, api_key="unused", base_url=chat.url)
    else:
        model = remit.OpenAIModel(chat.model, api_key="unused", base_url=chat.url, api="responses")
    return System(root, model=model, journal=chat.database)


async def turns_of(root, chat: Chat) -> Turn:
    system = await chat.stack.enter_async_context(system_of(root, chat))

    async def turn(conversation: str, question: str) -> str:
        events = system.start(question, conversation=conversation).events()
        return "".join([event.text async for event in events if event.kind == "text_delta"])

    return turn


async def agent(chat: Chat) -> Turn:
    return await turns_of(orders(), chat)


async def handoff(chat: Chat) -> Turn:
    from remit.topologies import Peers

    desks = [Agent("front", FRONT_INSTRUCTION), orders()]
    return await turns_of(Peers("desks", desks, allowed_handoffs={"front": ["orders"]}, next_turn="entry"), chat)


async def app(chat: Chat):
    """It joins the deltas of each 100 ms into one event, while the peers send an event for each."""
    from remit import serving

    return serving.app(system_of(orders(), chat), authenticate=lambda request: "customer")
