"""The fields in which a card names hooks: Remit's `hooks`, and fast-agent's `tool_hooks` and `lifecycle_hooks`."""

from remit.card_format.card import Card, Field
from remit.protocol.errors import suggest

FAST_AGENT_HOOKS = {
    "tool_hooks": ("before_llm_call", "after_llm_call", "before_tool_call", "after_tool_call", "after_turn_complete"),
    "lifecycle_hooks": ("on_start", "on_shutdown"),
}


def listed_hooks(card: Card, value: object, field: Field) -> list[tuple[str, Field]]:
    if value and isinstance(value, dict):
        problem = "expected a list of file.py:Name, each a Hook. Remit does not run Claude Code's hooks"
        raise card.error(f"{problem}, and without them the agent could do more than the card allows.", *field)
    return card.words(value or [], *field)


def take_fast_agent_hooks(card: Card, is_agent: bool) -> dict[str, tuple[str, Field]]:
    """The function that the card names for each event, and where it does."""
    named: dict[str, tuple[str, Field]] = {}
    for key, events in FAST_AGENT_HOOKS.items():
        for event, reference in card.mapping(card.fields.pop(key, None) or {}, key).items():
            if not is_agent:
                raise card.error("only an agent's card has this field. List a Hook in `hooks` instead.", key)
            if event not in events:
                raise card.error(f"there is no such hook. {suggest(str(event), events)}", key, event)
            named[event] = str(reference), (key, event)
    return named
