"""Reads and checks the trial that the arguments of `yolosweep add` describe."""

from collections.abc import Sequence

from search._core.domains import as_value
from search._core.hardware import count_ranks
from search._core.state import SweepState
from search._plan.inputs import Inputs
from search._plan.params import model_fingerprints, typed
from search._store.requests import Addition
from trainers._api.messages import Layout
from trainers._api.params import BadParam, Params, Value
from trainers._api.settings import Optimizer, Settings
from trainers._api.trainer import Trainer
from trainers._io.errors import InputError, bad_input, suggestion
from trainers._io.yaml import parse_value

_LAYOUT_KEYS = ("gpus", "global_batch", "subdivisions")
_KEYS = (*_LAYOUT_KEYS, "learning_rate", "lr_factor", "optimizer", "length_factor")


def read_addition(assignments: Sequence[str], inputs: Inputs, state: SweepState) -> Addition:
    """Whatever the assignments leave out is the recipe's, except that the rate follows the batch by its rule."""
    written, trainer = _by_key(assignments), inputs.trainer
    baseline = trainer.baseline(inputs.sweep.recipe.gpus)
    layout = _layout(written, baseline.layout, trainer, state)
    optimizer, length = _optimizer(written, trainer), _length(written, trainer, state)
    if layout.global_batch > (images := round(length * state["sweep"]["budget"]["images"])):
        cause = f"a trial of {images:,} images is less than one update of batch {layout.global_batch:,}"
        raise _refusal(written, ["global_batch", "length_factor"], cause, "Give a smaller batch, or a longer trial")
    rates = ["learning_rate", "lr_factor"]
    if all(key in written for key in rates):
        raise _refusal(written, rates, "both set the learning rate", "Give one of them")
    rule = baseline.scaled_rate(layout.global_batch, 1, optimizer)
    lr_factor = _number(written, "lr_factor", _number(written, "learning_rate", rule) / rule)
    if optimizer == "recipe" and lr_factor > baseline.max_lr_factor:
        raise _refusal(written, rates, "the trainer accepts no rate so high", "Give a lower one")
    params, usual = _params(written, trainer, optimizer)
    models = model_fingerprints(trainer, [params["cfg"]] if "cfg" in params else [])
    return Addition(vars(layout), lr_factor, optimizer, length, params, usual, models)


def _by_key(assignments: Sequence[str]) -> dict[str, str]:
    written: dict[str, str] = {}
    for each in assignments:
        key, _, text = (part.strip() for part in each.partition("="))
        if not (key and text):
            raise bad_input(each, None, "is not KEY=VALUE", "Write it as in global_batch=128, without spaces")
        if key in written:
            raise bad_input(each, None, f"{key} is given twice", "Run `yolosweep add` once for each trial")
        written[key] = text
    return written


def _refusal(written: dict[str, str], keys: Sequence[str], cause: str, remedy: str) -> InputError:
    given = [f"{key}={written[key]}" for key in keys if key in written]
    return bad_input(" ".join(given) or "the trial", None, cause, remedy)


def _value(written: dict[str, str], key: str) -> Value:
    try:
        return as_value(parse_value(written[key], key)[0])
    except (InputError, ValueError):
        raise _refusal(written, [key], "is not a single value", "Give one number, true or false") from None


def _number(written: dict[str, str], key: str, default: float) -> float:
    value = _value(written, key) if key in written else default
    is_whole = key in _LAYOUT_KEYS
    if isinstance(value, bool | str) or not 0 < value < 2**53 or (is_whole and value % 1):
        cause = f"{key} must be a {'whole ' * is_whole}number above 0"
        raise _refusal(written, [key], cause, "Write numbers as 0.25 and 128")
    return value


def _layout(written: dict[str, str], baseline: Layout, trainer: Trainer, state: SweepState) -> Layout:
    try:
        layout = Layout(*(int(_number(written, key, getattr(baseline, key))) for key in _LAYOUT_KEYS))
    except ValueError as error:
        raise _refusal(written, _LAYOUT_KEYS, str(error), "Change one of them; a batch is never rounded") from None
    device, most = state["hardware"]["device"], state["hardware"]["ranks"]
    if trainer.capabilities.outside:  # It needs one machine, and only the searched counts are known to fit on one.
        most = max(baseline.gpus, *state["sweep"]["search"]["gpus"])
    if layout.gpus > min(most, limit[0] if (limit := trainer.rank_limit(device)) else most):
        cause = limit[1] if limit and layout.gpus <= most else f"the sweep has room for {count_ranks(most, device)}"
        raise _refusal(written, ["gpus"], cause, "Give fewer")
    if refusal := trainer.refusal(layout):
        raise _refusal(written, _LAYOUT_KEYS, refusal, "Give another layout")
    return layout


def _optimizer(written: dict[str, str], trainer: Trainer) -> Optimizer:
    name = written.get("optimizer", "recipe").lower()
    if name in ("recipe", trainer.recipe_optimizer):
        return "recipe"
    if name not in trainer.other_optimizers:
        offered = " or ".join([trainer.recipe_optimizer, *trainer.other_optimizers])
        raise _refusal(written, ["optimizer"], "this sweep's trainer has no such optimizer", f"Give {offered}")
    return name


def _length(written: dict[str, str], trainer: Trainer, state: SweepState) -> float:
    length, whole = _number(written, "length_factor", 1), trainer.schedule.images
    if length == 1:
        return 1
    if state["provisional"] or state["sweep"]["budget"]["images"] != whole:
        cause = "another length can be judged only once the sweep has a baseline of the recipe's whole length"
        raise _refusal(written, ["length_factor"], cause, "Leave it out")
    return trainer.resized(max(1, round(length * whole))).images / whole if trainer.epoch else length


def _params(
    written: dict[str, str], trainer: Trainer, optimizer: Optimizer
) -> tuple[dict[str, Value], dict[str, Value]]:
    """Returns the params that differ from the recipe, and the recipe's values of those."""
    given, usual = {}, {}
    names = [key for key in written if key not in _KEYS]
    for name in names:
        try:
            tunable = trainer.tunable(name, names)
        except BadParam as error:
            hint = "" if "did you mean" in error.cause else suggestion(name, _KEYS)
            remedy = f"The keys are {', '.join(_KEYS)} and the recipe's other settings"
            raise _refusal(written, [name], error.cause + hint, remedy) from None
        try:
            given[name] = typed(name, _param_value(written, name, tunable.recipe_value), tunable)
        except BadParam as error:
            raise _refusal(written, [name], error.cause, error.remedy) from None
        if given[name] != tunable.recipe_value:
            usual[name] = tunable.recipe_value
    params = Params({name: given[name] for name in usual})
    try:
        if params:  # They are checked together, since one may need another.
            trainer.with_params(given)
    except BadParam as error:
        raise _refusal(written, names, error.cause, error.remedy) from None
    for name in names:
        if trainer.ignores(name, Settings(params=params)):
            cause = f"{name} has no effect beside this trial's other settings"
            raise _refusal(written, names, cause, "Leave it out, or give the setting that switches it on")
        if trainer.ignores(name, Settings(optimizer=optimizer, params=params)):
            raise _refusal(written, [name, "optimizer"], f"this optimizer ignores {name}", "Leave out one of them")
    return dict(params), usual


def _param_value(written: dict[str, str], name: str, recipe_value: Value) -> Value:
    """A text is taken as it is written, except that quotes around it are removed as `--set` removes them."""
    is_plain_text = isinstance(recipe_value, str) and not written[name].startswith(("'", '"'))
    return written[name] if is_plain_text else _value(written, name)
