"""What a trainer remembers of its sweep file for the sake of params, and the models that `cfg` has named."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from trainers._api.params import Tunable, Value
from trainers._backends import Sources
from trainers._backends.params import MODEL, bad_model
from trainers._io.errors import InputError
from trainers._io.files import is_file
from trainers._io.paths import Locator, Place, absolute, plain_path
from trainers._ultralytics.model_file import find_model

_Model = TypeVar("_Model")


class _Cache(dict[str, _Model]):
    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles no model, since a worker needs only that of its trial."""
        return _Cache, ()


@dataclass(frozen=True, kw_only=True)
class ParamContext(Generic[_Model]):
    sweep_file: Path = Path("sweep.yaml")
    cfg: str = ""
    """The model, as the sweep file writes it."""
    gpus: int = 1
    searched: frozenset[str] = frozenset()
    """The names under `search.params`. They decide only what is refused, and never what a trial trains."""
    _models: _Cache[_Model] = field(default_factory=_Cache, compare=False, repr=False)

    @classmethod
    def of(cls, sources: Sources) -> Self:
        file, search = sources.file, sources.file.data.get("search")
        params = search.get("params") if isinstance(search, dict) else None
        searched = frozenset(map(str, params if isinstance(params, dict) else ()))
        return cls(sweep_file=file.path, cfg=file.text(MODEL) or "", gpus=sources.gpus, searched=searched)

    @property
    def tunable(self) -> Tunable:
        return Tunable(recipe_value=self.cfg, changes_speed=True)

    def model(self, written: Value, read: Callable[[str], _Model], *, may_be_built_in: bool = False) -> _Model:
        """Returns what `read` makes of a model's absolute path or built-in name. Each model is read only once."""
        if (name := str(written)) not in self._models:
            try:
                self._models[name] = read(self._place(name, may_be_built_in))
            except InputError as error:
                raise bad_model(name, error) from None
        return self._models[name]

    def _place(self, written: str, may_be_built_in: bool) -> str:
        locator = Locator(self.sweep_file.parent, [])

        def find(name: str) -> Path | None:
            found = locator.find(name, [locator.home, absolute(".")], Place(self.sweep_file, None))
            return Path(found) if found and is_file(Path(found)) else None

        if model := find_model(written, find):
            return str(model)
        if may_be_built_in and Path(written).name == written:
            return written
        path = self.sweep_file.parent / plain_path(written)
        raise InputError(f"'{path}' is no file. Give its path from the sweep file.")
