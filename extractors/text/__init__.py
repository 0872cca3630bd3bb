"""The tokenizers and text towers of CLIP and SigLIP."""
