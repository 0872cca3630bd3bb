"""Making or loading a retrieval head of the kind that its card names: LAFF or TeachCLIP."""

from pathlib import Path

from framebank.heads.folder import Card, load_weights, read_card
from framebank.heads.retrieval.inputs import RetrievalHead
from framebank.heads.retrieval.laff import Laff
from framebank.heads.retrieval.teachclip import Student


def new_head(card: Card) -> RetrievalHead:
    """Make an untrained head of the kind that the card describes."""
    return Laff(card) if card.kind == "laff" else Student(card)


def load_head(folder: Path) -> tuple[Card, RetrievalHead]:
    """Load a trained retrieval head, in eval mode, with its card."""
    card = read_card(folder, "laff", "teachclip")
    head = new_head(card)
    load_weights(folder, card, head)
    return card, head.eval()
