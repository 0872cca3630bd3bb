"""Text-to-video search, and its evaluation on captions."""

from pathlib import Path

from framebank.extractors.errors import UsageError
from framebank.heads.captions import read_captions
from framebank.heads.metrics import ranks_of, retrieval_metrics
from framebank.index.exact import Hit, best_hits, score_table
from framebank.index.scoring import check_pool
from framebank.pipeline.encoders import check_texts, encode_texts, has_text_side, load_text_side
from framebank.pipeline.id_lists import Ids, read_ids
from framebank.pipeline.store.store import Store, StrPath


def search(
    text: str, store: StrPath, *, model: str | None = None, top: int = 10, pool: str = "blend", ids: Ids | None = None
) -> list[Hit]:
    """The videos, or shots, that match `text` best, best first."""
    check_pool(pool)
    check_texts([text])
    if top < 1:
        raise UsageError(f"--top must be at least 1, not {top}")
    feature = Store(store).feature(model, has_text_side)
    query = encode_texts(load_text_side(feature, model), [text])
    return best_hits(feature.blocks(read_ids(ids)), query, top, pool)[0]


def evaluate_retrieval(
    store: StrPath, annotations: StrPath, *, model: str | None = None, pool: str = "blend", ids: Ids | None = None
) -> dict[str, float]:
    """Each caption is a query over the videos that the captions name. All of those must be stored."""
    check_pool(pool)
    feature = Store(store).feature(model, has_text_side)
    captions = read_captions(Path(annotations), read_ids(ids))
    videos = sorted({caption.video for caption in captions})
    blocks = list(feature.blocks(videos))
    queries = encode_texts(load_text_side(feature, model), [caption.text for caption in captions])
    table = score_table(blocks, queries, videos, pool)
    ranks = ranks_of(table, videos, [caption.video for caption in captions])
    return {"queries": len(captions), "videos": len(videos)} | retrieval_metrics(ranks)
