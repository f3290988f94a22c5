# yolo11n on BCCD from random weights, with Ultralytics' defaults: batch 16, nbs 64 and optimizer auto.
# It asks one question in five minutes: may the batch of 64 go through in one pass? docs/measurements.md describes the files.
trainer: ultralytics
cfg: yolo11n.yaml
data: bccd/data.yaml
recipe:
  epochs: 20
  imgsz: 320
  val: false
search:
  global_batch: [64]
  subdivisions: [1, 4]
goal:
  max_map_drop: 0.02
budget:
  trials: 2
  confirm_seeds: 2
