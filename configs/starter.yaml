# Only cfg and data are required. Paths are relative to this file.
cfg: yolov4-tiny.cfg            # the recipe that works today: a Darknet cfg, or a model such as yolo26n.pt
data: obj.data                  # a Darknet .data file or an Ultralytics data.yaml
# weights: yolov4-tiny.conv.29  # whole or partial; without it, trials start from scratch
# trainer: native               # or darknet, ultralytics or command: the program that will do your real training

# recipe: {gpus: 1, fork: alexeyab}  # how the cfg is run today; fork: alexeyab or hank

# search:                       # each defaults to a range that suits the machine
#   gpus: [1, 2, 4]
#   global_batch: [64, 128, 256]  # Ultralytics' nbs
#   subdivisions: [1, 2, 4]       # gradient accumulation steps; Ultralytics' nbs / batch
#   lr_factor: {low: 0.25, high: 2}
#   optimizer: [recipe, muon]     # only `yolosweep train` can repeat a winner with muon or adamw
#   length: {low: 0.25, high: 1}  # images trained, as a share of the recipe's

goal:
  optimize: time                # time, gpu_hours, energy, cost or map
  max_map_drop: 0.01            # how far mAP@0.5 may fall below the baseline's
  # target: backup/final.weights  # weights that you trained with this recipe; saves training the baseline
  # metric: map50               # map50, map50_95 or ap50/CLASS

budget:
  # trainings: 1                # the sweep's GPU time, in whole trainings of the baseline
  # confirm_seeds: 3            # fresh seeds for the verdict; by default up to 8, until it is decided
  # time: 8h                    # shortens the trials until the sweep fits
  # trials: 24                  # by default the search ends once it has its answer
  # images: 64000               # per trial; by default as many as the budget allows
