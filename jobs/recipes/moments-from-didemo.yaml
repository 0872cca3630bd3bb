# MGQP across domains, trained on DiDeMo: framebank run moments-from-didemo.yaml
# The published figures are Rank@1 with ActionCLIP, whose checkpoint goes into weights/actionclip.
store: stores/didemo
sources: [data/didemo/videos]
models: [actionclip=weights/actionclip]
fps: 1
then:
  - train mgqp --preset published --variant mgqp --annotations data/didemo/train_data.json --out work/didemo-mgqp
  - train mgqp --preset published --variant mmn-feature --annotations data/didemo/train_data.json --out work/didemo-mmn-feature

  - extract data/youcook2/videos --store stores/youcook2 --model actionclip=weights/actionclip --fps 1
  # Published for YouCookII at IoU 0.3/0.5: MGQP 8.51/3.01, MMN-Feature 7.85/2.38.
  - eval moments --store stores/youcook2 --annotations data/youcook2/youcookii_annotations_trainval.json --head work/didemo-mgqp
  - eval moments --store stores/youcook2 --annotations data/youcook2/youcookii_annotations_trainval.json --head work/didemo-mmn-feature
