# MSR-VTT's 1k-A split: framebank run msrvtt.yaml. docs/results.md has the published figures, which used a fine-tuned CLIP.
store: stores/msrvtt
sources: [data/msrvtt/videos]
models: [clip-vit-b32, siglip-b16, ircsn]
fps: 2
then:
  - train laff --annotations data/msrvtt/MSRVTT_data.json --ids data/msrvtt/MSRVTT_train.9k.csv --out work/laff
  - >-
    train teachclip --model clip-vit-b32 --out work/teachclip
    --annotations data/msrvtt/MSRVTT_data.json --ids data/msrvtt/MSRVTT_train.9k.csv
  - eval retrieval --annotations data/msrvtt/MSRVTT_JSFUSION_test.csv --model clip-vit-b32
  - eval retrieval --annotations data/msrvtt/MSRVTT_JSFUSION_test.csv --head work/laff
  - eval retrieval --annotations data/msrvtt/MSRVTT_JSFUSION_test.csv --head work/teachclip
