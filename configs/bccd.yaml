# yolov4-tiny on the BCCD blood-cell photographs, on one GPU. docs/measurements.md describes the files.
cfg: bccd/yolov4-tiny-bccd.cfg
data: bccd/bccd.data
search:
  gpus: [1]
  global_batch: [64, 128]
  subdivisions: [1, 2]
  lr_factor: {low: 0.25, high: 1}
goal:
  optimize: time
  max_map_drop: 0.02
budget:
  trials: 10
  images: 48000
