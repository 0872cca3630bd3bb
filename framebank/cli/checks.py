"""Refusing a wrong call before its command imports torch, which takes seconds.

The functions behind the commands make the same checks, with the same messages, for callers in Python.
"""

from framebank.index.scoring.checks import check_pool, check_top


def check_store(store: str | None, *models: str | None) -> None:
    """Refuse a store that is not there, and a feature or model that it lacks."""
    if store is None:
        return
    from framebank.pipeline.store.backends.paths import bucket_path
    from framebank.pipeline.store.store import Store

    if bucket_path(store):
        return  # the command lists it, and a second listing would slow down every right call
    opened = Store(store)
    for model in filter(None, models):
        if not opened.names_for(model):
            opened.feature(model)  # raises, and says what the store has


def check_search(*, text: str | None = None, top: int | None = None, pool: str | None = None) -> None:
    """Refuse an unusable text, number of hits or pooling rule."""
    if top is not None:
        check_top(top)
    if pool is not None:
        check_pool(pool)
    if text is not None:
        from framebank.pipeline.queries.encoders import check_texts

        check_texts([text])
