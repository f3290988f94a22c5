"""Keeps Ultralytics off the network in a benchmark. This imports nothing that could change its speed."""

from pathlib import Path


def offline_environment(folder: Path) -> dict[str, str]:
    """Returns the variables under which Ultralytics downloads nothing, and keeps its settings in `folder`."""
    (folder / "Ultralytics").mkdir()
    for font in ("Arial.ttf", "Arial.Unicode.ttf"):  # Ultralytics would download them, though nothing is drawn.
        (folder / "Ultralytics" / font).touch()
    return {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(folder), "MPLCONFIGDIR": str(folder)}


def import_offline() -> None:
    """Imports Ultralytics, which sets its thread count if it comes before PyTorch, and turns off its integrations."""
    from ultralytics import settings
    from ultralytics.engine import trainer

    integrations = ("sync", "clearml", "comet", "dvc", "mlflow", "raytune", "tensorboard", "wandb")
    settings.update(dict.fromkeys(integrations, False))
    trainer.check_amp = lambda model: next(model.parameters()).is_cuda  # The real check downloads a model.
