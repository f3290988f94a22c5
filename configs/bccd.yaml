# Yolo-Fastest on the BCCD blood-cell photographs, on one GPU. docs/measurements.md describes the files.
cfg: yolo-fastest/yolo-fastest-bccd.cfg
weights: yolo-fastest/yolo-fastest-1.1.conv.109
data: bccd/bccd.data
search:
  gpus: [1]
  global_batch: [64, 128]
  subdivisions: [1]
  lr_factor: {low: 0.125, high: 1}
goal:
  optimize: time
  max_map_drop: 0.02
budget:
  trials: 10
