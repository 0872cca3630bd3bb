"""The fast transformer that CLIP, SigLIP, ViT and DINOv2 share."""
