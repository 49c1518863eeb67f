"""What a card's fields mean, and how they become definitions.

Two packages build on this: `remit.cards` for cards that a person wrote, and `remit.smart` for those of a model.
"""
