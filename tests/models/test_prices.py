import random

import pytest
from genai_prices import Usage, calc_price

from remit.actors.models.prices import find_listing


@pytest.mark.parametrize(
    "name", ["claude-haiku-5-5", "claude-sonnet-5-6", "claude-opus-5-6", "gpt-5", "gemini-2.5-pro"]
)
def test_costs_are_the_librarys_in_every_tier(name):
    rng, listing = random.Random(name), find_listing(name, ["anthropic", "openai", "google"])
    edges = [size + step for size in (100_000, 128_000, 200_000, 272_000) for step in (-1, 0, 1)]
    for size in [0, 1, *edges, *(rng.randrange(900_000) for _ in range(40))]:
        read = rng.choice([0, rng.randint(0, size)])
        counts = {
            "input_tokens": size,
            "output_tokens": rng.randrange(2) * rng.randrange(9999),
            "cache_read_tokens": read,
        }
        if name.startswith("claude"):
            counts["cache_write_tokens"] = written = rng.choice([0, size - read, rng.randint(0, size - read)])
            counts |= {
                "cache_write_1h_tokens": rng.choice([0, written, written // 2]),
                "web_searches": rng.randrange(3),
            }
        usage = Usage(**{unit: count for unit, count in counts.items() if count})
        assert listing.cost(**counts) == float(calc_price(usage, name, provider_id=listing.provider).total_price)
