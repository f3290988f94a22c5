# A small YOLOv3-style network on BCCD, trained by the Darknet on the PATH, from the usual batch=64 and subdivisions=16.
# docs/measurements.md describes the files.
trainer: darknet
cfg: plain-bccd.cfg
data: bccd/bccd.data
search:
  global_batch: [64, 128]
  subdivisions: [1, 4, 16]
goal:
  max_map_drop: 0.02
budget:
  images: 19200  # the whole recipe
  time: 9m
