# yolo11n on BCCD from random weights, with Ultralytics' defaults: batch 16, nbs 64 and optimizer auto.
# docs/measurements.md describes the files.
trainer: ultralytics
cfg: yolo11n.yaml
data: bccd/data.yaml
recipe:
  epochs: 30
  imgsz: 320
search:
  global_batch: [64, 128]
  subdivisions: [1, 4]
goal:
  max_map_drop: 0.02
budget:
  images: 6150  # the whole recipe
  time: 13m
