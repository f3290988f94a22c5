"""From a network and validation images to mAP."""
