"""The transformer that CLIP, SigLIP, ViT and DINOv2 share: one block, and a vision and a text tower made of it."""
