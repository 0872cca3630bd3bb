# MGQP across domains, trained on TACoS: framebank run moments-from-tacos.yaml
# The published figures are Rank@1 with ActionCLIP, whose checkpoint goes into weights/actionclip.
store: stores/tacos
sources: [data/tacos/videos]
models: [actionclip=weights/actionclip]
fps: 1
then:
  - train mgqp --preset published --variant mgqp --annotations data/tacos/train.json --out work/tacos-mgqp
  - train mgqp --preset published --variant mmn-feature --annotations data/tacos/train.json --out work/tacos-mmn-feature

  - extract data/charades/videos --store stores/charades --model actionclip=weights/actionclip --fps 1
  # Published for Charades-STA at IoU 0.3/0.5/0.7: MGQP 39.36/23.96/10.39, MMN-Feature 36.26/21.26/9.25.
  - eval moments --store stores/charades --annotations data/charades/charades_sta_test.txt --head work/tacos-mgqp
  - eval moments --store stores/charades --annotations data/charades/charades_sta_test.txt --head work/tacos-mmn-feature

  - extract data/youcook2/videos --store stores/youcook2 --model actionclip=weights/actionclip --fps 1
  # Published for YouCookII at IoU 0.3/0.5: MGQP 9.20/3.56, MMN-Feature 7.88/2.60.
  - eval moments --store stores/youcook2 --annotations data/youcook2/youcookii_annotations_trainval.json --head work/tacos-mgqp
  - eval moments --store stores/youcook2 --annotations data/youcook2/youcookii_annotations_trainval.json --head work/tacos-mmn-feature
