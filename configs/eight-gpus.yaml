# A long recipe on an eight-GPU machine: search on a shortened schedule, for the fewest GPU-hours.
cfg: yolov4.cfg
weights: yolov4.conv.137
data: data.yaml
recipe: {gpus: 1, fork: hank}
search:
  gpus: [1, 2, 4, 8]
  global_batch: [64, 128, 256, 512]
  subdivisions: [1, 2, 4, 8]
goal:
  optimize: gpu_hours
  max_map_drop: 0.005
budget:
  time: 12h
