# Yolo-Fastest on the BCCD blood-cell photographs, on one GPU. docs/results.md says where to get the files.
cfg: yolo-fastest/yolo-fastest-bccd.cfg
weights: yolo-fastest/yolo-fastest-1.1.conv.109
data: bccd/bccd.data
search:
  gpus: [1]
  global_batch: [32, 64, 128]
  subdivisions: [1, 2]
goal:
  optimize: time
  max_map_drop: 0.02
budget:
  trials: 8
