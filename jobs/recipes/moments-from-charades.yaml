# MGQP across domains, trained on Charades-STA: framebank run moments-from-charades.yaml
# The published figures are Rank@1 with ActionCLIP, whose checkpoint goes into weights/actionclip.
store: stores/charades
sources: [data/charades/videos]
models: [actionclip=weights/actionclip]
fps: 1
then:
  - train mgqp --preset published --variant mgqp --annotations data/charades/charades_sta_train.txt --out work/charades-mgqp
  - train mgqp --preset published --variant mmn-feature --annotations data/charades/charades_sta_train.txt --out work/charades-mmn-feature

  - extract data/tacos/videos --store stores/tacos --model actionclip=weights/actionclip --fps 1
  # Published for TACoS at IoU 0.1/0.3/0.5: MGQP 29.56/10.24/3.54, MMN-Feature 27.07/7.30/1.62.
  - eval moments --store stores/tacos --annotations data/tacos/test.json --head work/charades-mgqp
  - eval moments --store stores/tacos --annotations data/tacos/test.json --head work/charades-mmn-feature
