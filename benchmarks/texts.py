"""How fast texts are encoded: a process's first query, a warm one, and batches.

    python -m benchmarks.texts [--model clip-vit-b32 --model siglip-b16] [--upstream]

The texts are MSR-VTT's test sentences. `--upstream` adds open_clip or transformers, and the lowest cosine to it.
"""

import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch

from benchmarks.options import new_parser
from benchmarks.workloads import msrvtt_queries
from framebank.pipeline.queries.encoders import Encoder

Encode = Callable[[Sequence[str]], np.ndarray]
_QUERIES = 30
# SigLIP pads every text to 64 tokens, so a larger batch shows nothing new.
_BATCH_SIZES = {"clip-vit-b32": (100, 1000), "siglip-b16": (100,)}


def timed(encode: Encode, texts: Sequence[str]) -> tuple[np.ndarray, float]:
    """Return the texts' embeddings, and the seconds that they took."""
    began = time.perf_counter()
    return encode(texts), time.perf_counter() - began


def upstream_of(encoder: Encoder) -> Encode:
    """Return the text encoder of open_clip or of transformers, with the same weights."""
    import open_clip
    from transformers import SiglipTextModel, SiglipTokenizer, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    path = encoder.checkpoint.path
    if encoder.model == "clip-vit-b32":
        clip = open_clip.create_model("ViT-B-32-quickgelu", str(path)).eval()
        return lambda texts: clip.encode_text(open_clip.tokenize(texts)).numpy()
    tower, tokenizer = SiglipTextModel.from_pretrained(path.parent), SiglipTokenizer.from_pretrained(path.parent)
    options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
    return lambda texts: tower(**tokenizer(texts, **options)).pooler_output.numpy()


def print_speeds(name: str, encode: Encode, texts: list[str], batch_sizes: Sequence[int]) -> np.ndarray:
    """Print one line of figures, and return the embeddings of the texts that were encoded alone."""
    _, first = timed(encode, texts[-1:])
    vectors, seconds = zip(*(timed(encode, [text]) for text in texts[:_QUERIES]), strict=True)
    alone, is_same = np.concatenate(vectors), True
    cells = [f"first query {1e3 * first:.0f} ms", f"a warm query {1e3 * statistics.median(seconds):.1f} ms"]
    for size in batch_sizes:
        batch, batch_seconds = timed(encode, texts[:size])
        is_same &= np.array_equal(batch[:_QUERIES], alone)
        cells.append(f"{len(batch):,} texts at {len(batch) / batch_seconds:.0f} a second")
    print(f"{name}: {', '.join(cells)}; {'the same' if is_same else 'other'} bits alone and in a batch", flush=True)
    return alone


@torch.no_grad()
def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--model", action="append", choices=list(_BATCH_SIZES))
    parser.add_argument("--upstream", action="store_true")
    options = parser.parse_args()
    texts = list(msrvtt_queries(all_1000=True).values())
    print(f"threads: {torch.get_num_threads()}")
    for model in options.model or _BATCH_SIZES:
        encoder = Encoder(model, "", model)
        ours = print_speeds(model, encoder.encode_texts, texts, _BATCH_SIZES[model])
        if options.upstream:
            upstream = print_speeds("  upstream", upstream_of(encoder), texts, [_QUERIES])
            cosines = torch.cosine_similarity(torch.tensor(ours).double(), torch.tensor(upstream).double())
            print(f"  lowest cosine {cosines.min():.7f}")


if __name__ == "__main__":
    main()
