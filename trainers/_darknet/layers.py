"""The kinds of layer that a cfg can hold, as plain records."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Convolution:
    channels: int
    filters: int
    size: int
    stride: int
    padding: int
    dilation: int
    groups: int
    batch_normalize: bool
    activation: str
    lr_multiplier: float

    @property
    def kernel_shape(self) -> tuple[int, int, int, int]:
        return self.filters, self.channels // self.groups, self.size, self.size


@dataclass(frozen=True)
class MaxPool:
    size: int
    stride: int
    padding: int
    """The total of both sides. The smaller half goes left and on top."""

    def output_size(self, size: int) -> int:
        return (size + self.padding - self.size) // self.stride + 1


@dataclass(frozen=True)
class Route:
    sources: tuple[int, ...]
    groups: int
    group_id: int


@dataclass(frozen=True)
class Shortcut:
    sources: tuple[int, ...]
    activation: str


@dataclass(frozen=True)
class Upsample:
    stride: int
    scale: float


@dataclass(frozen=True)
class Dropout:
    probability: float


@dataclass(frozen=True, kw_only=True)
class Head:
    """A [yolo] layer. The fields are named after its keys."""

    classes: int
    anchors: tuple[tuple[float, float], ...]
    """All `num` of them, in input pixels."""
    mask: tuple[int, ...]
    new_coords: bool
    scale_x_y: float
    iou_loss: str
    iou_normalizer: float
    obj_normalizer: float
    delta_normalizer: float
    ignore_thresh: float
    iou_thresh: float
    max_delta: float
    objectness_smooth: bool
    label_smooth_eps: float
    nms_kind: str
    beta_nms: float


Layer = Convolution | MaxPool | Route | Shortcut | Upsample | Dropout | Head
