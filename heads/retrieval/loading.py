"""Retrieval heads by their kind."""

from pathlib import Path

from framebank.heads.folder import Card, load_weights, read_card
from framebank.heads.retrieval.inputs import RetrievalHead
from framebank.heads.retrieval.laff import Laff
from framebank.heads.retrieval.teachclip import Student


def new_head(card: Card) -> RetrievalHead:
    return Laff(card) if card.kind == "laff" else Student(card)


def load_head(folder: Path) -> tuple[Card, RetrievalHead]:
    card = read_card(folder, "laff", "teachclip")
    load_weights(folder, card, head := new_head(card))
    return card, head.eval()
