# Yolo-Fastest on the BCCD blood-cell photographs, from batch 64 in 16 subdivisions, on one GPU.
# docs/measurements.md describes the files.
cfg: yolo-fastest/yolo-fastest-bccd.cfg
weights: yolo-fastest/yolo-fastest-1.1.conv.109
data: bccd/bccd.data
goal:
  optimize: time
  max_map_drop: 0.02
budget:
  images: 28800  # the whole recipe
  time: 9m
