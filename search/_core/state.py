"""The state of a sweep or a training: all that sweep.db holds besides the trials and their curves."""

from typing import Any, Literal, NotRequired, TypedDict

from trainers._api.messages import Device
from trainers._api.params import Value

SweepStatus = Literal["running", "interrupted", "finished"]


class StoredHardware(TypedDict):
    device: Device
    model: str | None
    ranks: int


class MlflowIds(TypedDict):
    """Where a sweep or a training is found in MLflow."""

    tracking_uri: str
    experiment_id: str
    run_id: NotRequired[str]
    model_uri: NotRequired[str]
    compare_url: NotRequired[str]


class Home(TypedDict):
    """Where sweep.db was when it was last used. This shows whether its folder has been moved or copied since."""

    host: str
    folder: str
    inode: int


class SweepFilePaths(TypedDict):
    """Three paths to the sweep file, since it, the sweep's folder or both may move."""

    from_folder: str
    absolute: str
    given: str


class WinnerId(TypedDict):
    sweep_id: str
    trial: str


class SweepState(TypedDict, total=False):
    """The keys are stored, so they must not be renamed. All are optional, so that an update has this type too."""

    # Set by the driver, and always present.
    sweep_id: str
    started_at: float
    status: SweepStatus
    drivers: list[str]
    """The ids of all the driver processes that have run it, the latest last."""
    mlflow: MlflowIds

    # Derived from the input and the hardware at the start of every run, and always present.
    sweep: dict[str, Any]
    """The sweep file's keys, with the defaults resolved."""
    sweep_file: SweepFilePaths
    """A training does not store this key."""
    controls: dict[str, dict[str, int]]
    """The layouts of the baseline and the linear rule, by role."""
    hardware: StoredHardware
    provisional: bool
    """True while the budget has yet to set the length of a trial."""
    fitted_images: int | None
    """The length of a trial, if the budget has set it."""
    thorough: bool
    """True if the sweep file states `budget.trials`, which is then spent in full."""
    workload: dict[str, int]
    cfg: str
    """The text of the recipe."""
    abilities: dict[str, Any]
    """The fields of the trainer's `Capabilities`."""
    rule_exponent: float
    """The power of the batch size by which the learning rate is scaled: 1 is the linear rule."""
    classes: list[str]
    dataset: dict[str, dict[str, int]]
    """The numbers of images and boxes, by split."""
    fingerprints: dict[str, str]
    versions: dict[str, str]

    # Set at the start of every run too, but not by the first release.
    dataset_reader: int
    recipe_only: bool
    """True if 0.1.0 began the sweep, which therefore searches other optimizers and lengths only if asked to."""
    fitted_length: float | None
    """The `length_factor` at which layouts are searched if the baseline is not trained, once the budget has set it."""
    has_stand_in: bool
    """True if the sure gain trains in place of the baseline."""
    allowed_gpu_s: float | None
    """`budget.trainings` in GPU-seconds, once the profiles have timed a training."""
    target_sha256: str | None
    """The digest of the weights that `goal.target` names."""
    recipe_optimizer: str
    """The real name of the optimizer that trials call `recipe`."""
    allows_kernels: bool
    """Whether trials may use fused layers and GPU decoding. 0.1.0 lacks it, and had neither."""
    rescoring: dict[str, Any] | None
    """The fields of the plan's `Rescoring`, if it has one."""
    recipe_params: dict[str, Value]
    """The recipe's value of each param that this or an earlier run has searched."""
    model_fingerprints: dict[str, str]
    """By each value of the param `cfg` that has been searched or added, what identifies its model."""
    hints: list[dict[str, Any]]
    """The best settings of the sweep that `warm_start` names, as they were first read."""
    overrides: list[str]
    """The arguments of `--set` in the latest run."""
    home: Home
    store_of_original: bool | None
    """True if the folder is a copy, and `mlflow` still names the original's store, which the copy must not write to."""

    # Set when the folder turns out to be a copy.
    tracking_id: str
    """Takes the place of `sweep_id` in the tags of the MLflow runs, so that the copy has runs of its own."""
    copied_from: str | None
    """The tracking id of the original."""

    # Set as the sweep goes on.
    elapsed_s: float
    """The running time of all drivers together."""
    profiles: list[dict[str, Any]]
    """The fields of each `Profile`."""
    additions: dict[str, dict[str, Any]]
    """The trials that `yolosweep add` has asked for, by request and in order, as the fields of an `Addition`."""
    added_params: dict[str, Value]
    """The recipe's value of each param that those set."""
    importance: dict[str, float] | None
    cut_short: str | None
    """Why the search ended early, if it did."""
    best: str | None
    """The winner's trial id."""
    portable: str | None
    """The id of the best trial that the user's own program can repeat. 0.1.0 lacks it, as all its trials are such."""
    portable_verdict: dict[str, Any] | None
    """What the reruns of portable finalists showed, as in result.json."""
    start_weights: str | None
    """The name of the file from which the user's own program starts, if the sweep wrote one."""
    written: dict[str, list[str]]
    """By file name, the SHA-256 of each recipe and starting weights that were written. Other content is the user's."""
    stale_files: list[str]
    """The names of the starting weights that an earlier result had and the present one lacks."""
    best_weights_of: str | None
    """The id of the trial whose weights are in best.weights."""
    reason: str | None
    """The explanation of the result, or the cause of the interruption."""
    remarks: list[str]
    """The sentences of `reason` that neither name the winner nor give the figures of reruns. 0.1.0 lacks them."""
    caveats: list[str]
    minor_caveats: list[str]
    """Those of `caveats` that would not change what the user does next. 0.1.0 lacks them."""
    verdict: dict[str, Any] | None
    """What the reruns showed, as in result.json."""
    unsettled: str | None
    """The verdict's first sentence, if the baseline stands because nothing could be judged. 0.1.0 lacks it."""
    cost: str | None
    """A sentence on what the sweep cost."""

    # Only a training has these.
    winner: WinnerId
    snapshot_every: int | None
    tracking_id_of_sweep: str
