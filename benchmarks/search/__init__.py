"""Records learning curves, and replays them through yolosweep's search and grid, random, TPE and GP searches."""
