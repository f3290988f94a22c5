"""Accounts for the cfg keys that no reader asked for, so that none is dropped in silence."""

from collections.abc import Iterator

from trainers._darknet.cfg import Cfg, Section
from trainers._errors import suggestion

_MOST_REPORTED = 50

# Without effect on what Darknet's detector training computes.
_INERT = {
    "net": {
        *("angle", "aspect", "max_crop", "min_crop", "inputs", "cutmix", "loss_scale", "use_cuda_graph"),
        *("max_chart_loss", "optimized_memory", "workspace_size_limit_MB", "show_receptive_field"),
    },
    # cls_normalizer only acts together with counters_per_class. The others count in the last head alone.
    "yolo": {"cls_normalizer", "jitter", "resize", "random", "max", "show_details"},
    "convolutional": {"stream", "wait_stream"},
    "route": {"stream", "wait_stream"},
    "maxpool": {"pad"},
}

# These make another network, so every number from a trial would be wrong.
_REFUSED = {
    *("antialiasing", "share_index", "binary", "xnor", "bin_output", "coordconv", "flipped"),
    *("sway", "rotate", "stretch", "stretch_sway", "stride_x", "stride_y", "maxpool_depth", "weights_type"),
    *("maxpool_zero_nonmax", "cbn", "embedding_layer", "map", "time_steps", "dontload", "dontloadscales"),
}

# Darknet applies these and the trainer does not.
_SKIPPED = {
    *("blur", "gaussian_noise", "mixup", "adversarial_lr", "attention", "dynamic_minibatch", "track"),
    *(
        "contrastive",
        "try_fix_nan",
        "weights_reject_freq",
        "equidistant_point",
        "num_sigmas_reject_badlabels",
    ),
    *(
        "badlabels_rejection_percentage",
        "truth_thresh",
        "counters_per_class",
        "focal_loss",
        "iou_thresh_kind",
    ),
    *("assisted_excitation", "grad_centr", "dropblock", "clip", "onlyforward", "dont_update"),
    *("burnin_update", "train_only_bn"),
}

_OF_DARKNET = _REFUSED | _SKIPPED | {"adam", "B1", "B2", "eps"}

# The value that switches a key off, where that is not 0. None: the key acts whatever its value.
_OFF = {
    "truth_thresh": "1",
    "time_steps": "1",
    "iou_thresh_kind": "iou",
    "weights_type": "none",
    "share_index": None,
    "embedding_layer": None,
}


def refuse_other_networks(cfg: Cfg) -> None:
    """Raises for a key that changes what the network computes, and that we cannot follow."""
    for section, key, value in _unapplied(cfg):
        if key in _REFUSED:
            raise section.error(key, f"{key}={value} is not supported", "Use a network that does not need it")


def audit_keys(cfg: Cfg, *, unknown_only: bool = False) -> None:
    """Call after all readers. Raises or warns for each key that is set and not applied."""
    refuse_other_networks(cfg)
    if cfg.net.flag("adam"):
        raise cfg.net.error("adam", "adam=1 is not supported", "Scale a recipe that trains with SGD")
    warn_of_keys(cfg, unknown_only=unknown_only)


def unknown_keys(cfg: Cfg) -> list[tuple[Section, str]]:
    """Call after all readers. Darknet most likely has no use for these either."""
    return [(section, key) for section, key, _ in _unapplied(cfg) if key not in _OF_DARKNET]


def warn_of_keys(cfg: Cfg, *, unknown_only: bool) -> None:
    reported: set[tuple[str, str]] = set()
    for section, key, value in _unapplied(cfg):
        if (section.kind, key) in reported or (unknown_only and key in _OF_DARKNET):
            continue
        if len(reported) == _MOST_REPORTED:
            section.warn(key, f"from here on, keys that are not applied go unnamed: {_MOST_REPORTED} have been")
            return
        reported.add((section.kind, key))
        if key in _SKIPPED:
            section.warn(key, f"{key}={value} is not applied: Darknet trains with it, trials do not")
        else:
            section.warn(key, f"{key} has no effect in this [{section.kind}]{suggestion(key, section.asked)}")


def _unapplied(cfg: Cfg) -> Iterator[tuple[Section, str, str]]:
    for section in (cfg.net, *cfg.layers):
        for key, entry in section.entries.items():
            if not (key in section.asked or key in _INERT.get(section.kind, ()) or _is_off(section, key)):
                yield section, key, entry.value


def _is_off(section: Section, key: str) -> bool:
    off, value = _OFF.get(key, "0"), section.entries[key].value
    if off is None or key not in _REFUSED | _SKIPPED:
        return False
    try:
        return float(value) == float(off)
    except ValueError:
        return value == off
