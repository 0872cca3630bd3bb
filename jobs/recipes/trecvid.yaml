# RUCMM's TRECVID 2023 ad-hoc search: framebank run trecvid.yaml. docs/training.md says what to put into data/.
store: stores/v3c2
sources: [data/v3c2/videos]
shots: data/v3c2/msb
models: [rucmm]
then:
  # Pre-training data: captions that BLIP writes for the shots of V3C1.
  - extract data/v3c1/videos --shots data/v3c1/msb --model rucmm --store stores/v3c1
  - caption --store stores/v3c1 --model blip --out work/v3c1-captions.jsonl
  - extract data/captioned/videos --model rucmm --store stores/captioned

  - train laff --preset published --store stores/v3c1 --annotations work/v3c1-captions.jsonl --out work/pretrained
  - >-
    train laff --init work/pretrained --store stores/captioned --out work/laff
    --annotations data/captioned/msrvtt.json --annotations data/captioned/tgif.tsv
    --annotations data/captioned/vatex.json
  - >-
    train teachclip --model clip-vit-l14-336 --store stores/captioned --out work/teachclip
    --annotations data/captioned/msrvtt.json

  - index --head work/laff
  - index --head work/teachclip
  # The weights are learned on the year before.
  - >-
    fuse --head work/laff --head work/teachclip --out work/fusion.json
    --topics data/tv22.topics.txt --qrels data/tv22.qrels.txt
  - search --fusion work/fusion.json --topics data/tv23.topics.txt --top 5000 --out work/fused.txt
  - rerank work/fused.txt --model blip2 --topics data/tv23.topics.txt --top 1000 --out work/run.xml
  - eval trec --qrels data/tv23.qrels.txt --run work/run.xml --json
