"""A module of the user's with a large table, for `benchmarks.ordinary`."""

PRICES = {f"key{n}": n for n in range(100_000)}


def price_of(key):
    return PRICES[key]
