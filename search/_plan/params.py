"""Checks `search.params` with the trainer, before anything is trained."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, product

from search._core.domains import Domain, Span, as_value, read_domains
from search._policy.params import Param
from search._policy.space import Space
from trainers._api.params import BadParam, Params, Tunable, Value
from trainers._api.settings import Settings
from trainers._api.trainer import Trainer
from trainers._io.errors import Faults
from trainers._io.yaml import YamlFile


def read_params(file: YamlFile, trainer: Trainer) -> dict[str, Param]:
    params, faults = {}, Faults()
    for name, domain in read_domains(file).items():
        with faults.collected():
            try:
                params[name] = _checked(trainer, name, domain)
            except BadParam as error:
                raise file.error(["search", "params", name], error.cause, error.remedy) from None
    faults.raise_any()
    return params


def refuse_ignored(file: YamlFile, params: Mapping[str, Param], trainer: Trainer, space: Space) -> None:
    """Raises if a param has no effect on any trial that the search could run."""
    knobs = product({layout.global_batch for layout in space.layouts}, space.optimizers, space.lengths)
    starts = {space.variants(*each)[0] for each in knobs}

    def has_effect(name: str, starts: Collection[Settings]) -> bool:
        trials = (replace(start, params=values) for values in _combinations(params) for start in starts)
        return not all(trainer.ignores(name, each) for each in trials)

    for name in params:
        if has_effect(name, starts):
            continue
        if has_effect(name, [Settings()]):
            cause = f"{name} has no effect with the searched optimizers and batches, which set it by their own rules"
            remedy = "Remove it, or search the recipe's optimizer and batch"
        else:
            cause = f"{name} has no effect with any of the searched values of the other params"
            remedy = "Remove it, or search a value that switches it on"
        raise file.error(["search", "params", name], cause, remedy)


def _combinations(params: Mapping[str, Param]) -> Iterator[Params]:
    """Yields the search's first values with up to two of them changed, since no param needs more than two others."""
    first = {name: param.nearest(param.tunable.recipe_value) for name, param in params.items()}
    changes = [(name, value) for name, param in params.items() for value in param.ends if value != first[name]]
    for count in range(3):
        yield from (Params(first | dict(chosen)) for chosen in combinations(changes, count))


def with_effective_params(trainer: Trainer, settings: Settings, params: Mapping[str, Value]) -> Settings:
    """Returns the settings with those of `params` that have an effect on a trial that has them all.

    Params are dropped one at a time. Two may switch each other off, and dropping both would switch them on again.
    """
    settings = replace(settings, params=Params(params))
    while ignored := next((name for name in settings.params if trainer.ignores(name, settings)), None):
        settings = replace(settings, params=Params({k: x for k, x in settings.params.items() if k != ignored}))
    return settings


def model_fingerprints(trainer: Trainer, models: Iterable[Value]) -> dict[str, str]:
    return {str(name): trainer.model_fingerprint(str(name)) for name in models}


def _checked(trainer: Trainer, name: str, domain: Domain) -> Param:
    """Returns the param with values of the recipe's type. Raises `BadParam` unless the trainer honours each of them."""
    tunable = trainer.tunable(name)
    if isinstance(domain, Span):
        if isinstance(tunable.recipe_value, bool | str):
            raise BadParam(f"{name} is not a number, so it has no range", "List its values")
        if tunable.step and domain.high // tunable.step * tunable.step < domain.low:
            raise BadParam(f"{name} must be {tunable.kind}, and its range holds none", "Widen the range")
        param = Param(domain, tunable)
    else:
        param = Param(tuple(dict.fromkeys(typed(name, value, tunable) for value in domain)), tunable)
    for value in param.ends:
        if value != tunable.recipe_value:
            trainer.with_params({name: value})
    return param


def typed(name: str, value: Value, tunable: Tunable) -> Value:
    """Returns the value in the type of the recipe's, or raises `BadParam`."""
    usual = tunable.recipe_value
    with suppress(ValueError):
        value = value if isinstance(usual, str) else as_value(value)
    if isinstance(usual, str):
        if not isinstance(value, bool):
            return str(value)
    elif isinstance(usual, bool):
        if value in (0, 1):
            return bool(value)
    elif not isinstance(value, str):
        if not tunable.step:
            return float(value)
        if value % tunable.step == 0:
            return int(value)
    raise BadParam(f"{name} must be {tunable.kind}, not {value!r}", f"Write values like the recipe's {usual!r}")
