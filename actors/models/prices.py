"""Prices and context windows, from the data that genai-prices bundles."""

from collections.abc import Sequence
from typing import NamedTuple


class Listing(NamedTuple):
    provider: str
    model: str
    context_window: int | None

    def cost(self, **tokens: int) -> float:
        """US dollars for these counts, named as in `genai_prices.Usage`. Input includes cached tokens."""
        from genai_prices import Usage, calc_price

        usage = Usage(**{name: count for name, count in tokens.items() if count})
        return float(calc_price(usage, self.model, provider_id=self.provider).total_price)


def find_listing(name: str, providers: Sequence[str]) -> Listing | None:
    from genai_prices import Usage, calc_price

    for provider in providers:
        try:
            return Listing(provider, name, calc_price(Usage(), name, provider_id=provider).model.context_window)
        except LookupError:
            continue
    return None
