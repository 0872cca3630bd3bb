"""Another team's package, as far as framebank can tell: small models whose right answers are known."""

from framebank.extractors.base import ModelCard

NUMBER = ModelCard("number", "stand_in_models:Number", dim=16)
NUMBER_SEGMENTS = ModelCard("number-segments", "stand_in_models:NumberSegments", dim=64, level="segment")
WAITING = ModelCard("waiting", "stand_in_models:Waiting", dim=16)
OVERFLOWING = ModelCard("overflowing", "stand_in_models:Overflowing", dim=16)
COLOUR = ModelCard("colour", "stand_in_models:Colour", dim=3, text=True)
WORDS = ModelCard("words", "stand_in_models:Words", dim=64, text=True)
OTHER_WORDS = ModelCard("other-words", "stand_in_models:Words", dim=64, text=True)
WORD_PAIRS = ModelCard("word-pairs", "stand_in_models:Words", dim=128, text=True, vectors=2)
