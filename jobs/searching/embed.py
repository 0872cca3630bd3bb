"""Texts and images as vectors that can be compared with a store's rows."""

import io
import os
from pathlib import Path

import numpy as np

from framebank.errors import UsageError
from framebank.index.scoring.vectors import unit_length
from framebank.index.search.inputs import Inputs, Item, check_items, check_kind, is_vector, items_of, pixels_of
from framebank.index.search.keeping import library_of
from framebank.options.definition import takes
from framebank.options.searching import EmbedOptions
from framebank.pipeline.outputs import OutputKind, check_output, write_output
from framebank.pipeline.sources.finding.video_names import IMAGE_SUFFIXES
from framebank.spelling import option


def _is_matrix_of_unit_rows(path: Path) -> bool:
    """Tell what `embed` writes from other arrays. A row has length 1, unless the model gave zeros for it."""
    matrix = np.load(path, mmap_mode="r")
    if matrix.ndim != 2 or matrix.dtype != np.float32:
        return False
    lengths = np.sqrt(np.einsum("ij,ij->i", matrix, matrix))
    return bool(lengths.any()) and np.allclose(lengths[lengths != 0], 1, atol=1e-4)


_VECTORS = OutputKind("a matrix of vectors", _is_matrix_of_unit_rows, (".npy",))


@takes(EmbedOptions, Inputs=Inputs)
def embed(options: EmbedOptions) -> np.ndarray:
    """Return a float32 matrix with a row of length 1 for each text or image, made by the model of a stored feature.

    With a retrieval `head`, texts are put into its space, where they can be compared with the export of that head.
    An image is a path, a PIL image or an array of pixels. A string that ends like an image's name is a path, and any
    other is a text, unless `kind` says that all are `text` or `image`. `out` is an .npy file to write the matrix to.
    """
    check_kind(options.kind)
    if options.model and options.head:
        raise UsageError(f"give either {option('model')} or {option('head')}")
    items = [_meant(item, options.kind) for item in items_of(options.texts_or_images)[0]]
    check_items(items)
    if options.head and not all(isinstance(item, str) for item in items):
        raise UsageError(f"{options.head}: a head embeds texts, and no images")
    if options.out is not None:
        check_output(options.out, _VECTORS, inputs=[item for item in items if isinstance(item, Path)])

    with library_of(options.store) as library:
        space = library.head_space(options.head) if options.head else library.feature_space(options.model)
        vectors = np.empty((len(items), space.dim), np.float32)
        if texts := {position: item for position, item in enumerate(items) if isinstance(item, str)}:
            vectors[list(texts)] = space.encode_texts(list(texts.values()))
        for position, item in enumerate(items):
            if position not in texts:
                vectors[position] = space.encode_picture(pixels_of(item))
    vectors = unit_length(vectors)
    if options.out is not None:
        np.save(data := io.BytesIO(), vectors)
        write_output(options.out, data.getbuffer())
    return vectors


def _meant(item: Item, kind: str | None) -> Item:
    """Turn a string that stands for an image into a path. Its spelling decides, and never what files there are."""
    if is_vector(item):
        raise UsageError("embed takes texts and images, and was given a vector; pixels are uint8")
    if not isinstance(item, str) or kind == "text":
        return item
    if kind == "image" or item.lower().endswith(IMAGE_SUFFIXES):
        return Path(item)
    if Path(item).suffix and os.path.isfile(item):
        raise UsageError(
            f"{item}: is a file, but not named like an image; say {option('kind', 'image')} or {option('kind', 'text')}"
        )
    return item
