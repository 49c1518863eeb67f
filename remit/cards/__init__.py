"""Cards: agents and topologies written as Markdown or YAML."""

from remit.card_format.builder import Cards
from remit.cards.loader import load_cards, preview_cards

__all__ = ["Cards", "load_cards", "preview_cards"]
