"""Reads the layers of a cfg and checks that their shapes fit together."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import mul
from typing import NamedTuple

from trainers import _limits as limits
from trainers._darknet.cfg import Cfg, NotANumber, Section
from trainers._darknet.layers import Convolution, Dropout, Head, Layer, MaxPool, Route, Shortcut, Upsample
from trainers._errors import InputError, bad_input, suggestion

ACTIVATIONS = ("linear", "leaky", "mish", "swish", "logistic", "relu", "relu6", "tanh")
_DARKNET_ONLY_ACTIVATIONS = (
    *("hard_mish", "loggy", "elu", "selu", "gelu", "relie", "plse", "hardtan", "lhtan", "ramp", "revleaky"),
    *("stair", "normalize_channels", "normalize_channels_softmax", "normalize_channels_softmax_maxval"),
)


class HeadMismatch(InputError):
    """`classes` and `filters` disagree. Which of them is wrong, only the dataset can tell."""


class Shape(NamedTuple):
    channels: int
    height: int
    width: int


@dataclass(frozen=True)
class Architecture:
    input: Shape
    layers: tuple[Layer, ...]
    letter_box: bool
    shapes: tuple[Shape, ...]
    """Of each layer's output."""

    @property
    def heads(self) -> tuple[Head, ...]:
        return tuple(layer for layer in self.layers if isinstance(layer, Head))

    @property
    def classes(self) -> int:
        return self.heads[-1].classes

    @property
    def gradient_bytes(self) -> int:
        """What the ranks add up in each update, in fp32. The biases hardly count."""
        return 4 * sum(math.prod(layer.kernel_shape) for layer in self.layers if isinstance(layer, Convolution))


def read_architecture(cfg: Cfg, size: tuple[int, int] | None = None) -> Architecture:
    """`size` is a width and height to check in place of the cfg's own."""
    width, height = size or (cfg.net.integer(key, low=1, high=limits.SIDE) for key in ("width", "height"))
    image = Shape(cfg.net.integer("channels", low=1), height, width)
    if image.channels not in (1, 3):
        raise cfg.net.error("channels", f"channels={image.channels} is not supported", "Use 3, or 1 for grey")
    layers: list[Layer] = []
    shapes: list[Shape] = []
    parameters = 0
    for section in cfg.layers:
        if section.kind not in _READERS:
            cause = f"[{section.kind}] is not supported{suggestion(section.kind, _READERS)}"
            raise section.error(None, cause, f"Use only these layers: {', '.join(_READERS)}")
        layer, shape = _READERS[section.kind](section, shapes[-1] if shapes else image, shapes)
        if min(shape) < 1:
            cause = f"this layer's output is empty for an input of {width}×{height}"
            raise section.error(None, cause, "Raise width and height, or lower a stride")
        parameters += math.prod(layer.kernel_shape) if isinstance(layer, Convolution) else 0
        _check_size(section, shape, parameters)
        _check_against_heads(section, layer, layers)
        layers.append(layer)
        shapes.append(shape)
    architecture = Architecture(image, tuple(layers), cfg.net.flag("letter_box"), tuple(shapes))
    if not architecture.heads:
        raise bad_input(cfg.path, None, "has no [yolo] layer", "Give the cfg of a YOLOv3 or later detector")
    return architecture


def _check_size(section: Section, shape: Shape, parameters: int) -> None:
    if parameters > limits.PARAMETERS:
        cause = f"this layer brings the network to {parameters:,} weights, above the limit of {limits.PARAMETERS:,}"
        raise section.error("filters", cause, "Check filters and size")
    if (values := math.prod(shape)) > limits.LAYER_VALUES:
        cause = f"this layer's output has {values:,} values per image, above the limit of {limits.LAYER_VALUES:,}"
        raise section.error(None, cause, "Check filters, stride and padding, and the input's width and height")


def _check_against_heads(section: Section, layer: Layer, earlier: Sequence[Layer]) -> None:
    sources = list(layer.sources) if isinstance(layer, Route | Shortcut) else []
    if earlier and not isinstance(layer, Route):
        sources.append(len(earlier) - 1)
    if any(isinstance(earlier[source], Head) for source in sources):
        cause = "this layer reads the output of a [yolo] layer"
        raise section.error(None, cause, "Follow [yolo] with a [route] to an earlier layer")
    if not earlier and not isinstance(layer, Convolution | MaxPool):
        raise section.error(None, f"[{section.kind}] cannot be the first layer", "Start with [convolutional]")
    if isinstance(layer, Head):
        first = next((other for other in earlier if isinstance(other, Head)), layer)
        if first.classes != layer.classes:
            cause = f"classes={layer.classes}, but an earlier [yolo] has classes={first.classes}"
            raise HeadMismatch(section.error("classes", cause, "Give every [yolo] the same number"))


def _choice(section: Section, key: str, default: str, known: Sequence[str], fallback: str) -> str:
    name = section.word(key, default)
    if name in known:
        return name
    section.warn(key, f"{key}={name} is unknown{suggestion(name, known)}; as in Darknet, {fallback} is used")
    return fallback


def _activation(section: Section, default: str) -> str:
    if (name := section.word("activation", default)) in _DARKNET_ONLY_ACTIVATIONS:
        remedy = f"Use one of: {', '.join(ACTIVATIONS)}"
        raise section.error("activation", f"activation={name} is not supported", remedy)
    return _choice(section, "activation", default, ACTIVATIONS, "relu")


def _convolution(section: Section, source: Shape, _: Sequence[Shape]) -> tuple[Layer, Shape]:
    size = section.integer("size", 1, low=1)
    padding = section.integer("padding", 0)
    dilation = section.integer("dilation", 1, low=1)
    layer = Convolution(
        channels=source.channels,
        filters=section.integer("filters", 1, low=1),
        size=size,
        stride=section.integer("stride", 1, low=1),
        padding=size // 2 if section.flag("pad") else padding,
        dilation=dilation if size > 1 else 1,
        groups=section.integer("groups", 1, low=1),
        batch_normalize=section.flag("batch_normalize"),
        activation=_activation(section, "logistic"),
        lr_multiplier=section.number("learning_rate", 1),
    )
    if layer.channels % layer.groups or layer.filters % layer.groups:
        cause = f"groups={layer.groups} must divide {layer.channels} inputs and {layer.filters} filters"
        raise section.error("groups", cause, "Change groups or filters")
    if layer.dilation > 1 and 2 * layer.padding != size - 1:
        # Darknet sizes the output as if there were no dilation, which is only right in this case.
        raise section.error("dilation", "dilation needs an odd size with pad=1", "Set pad=1 and an odd size")
    height, width = ((side + 2 * layer.padding - size) // layer.stride + 1 for side in source[1:])
    return layer, Shape(layer.filters, height, width)


def _maxpool(section: Section, source: Shape, _: Sequence[Shape]) -> tuple[Layer, Shape]:
    stride = section.integer("stride", 1, low=1)
    size = section.integer("size", stride, low=1, high=limits.SIDE)
    layer = MaxPool(size, stride, section.integer("padding", size - 1))
    return layer, Shape(source.channels, layer.output_size(source.height), layer.output_size(source.width))


def _sources(section: Section, key: str, shapes: Sequence[Shape]) -> tuple[int, ...]:
    sources = tuple(index + len(shapes) if index < 0 else index for index in section.integers(key))
    if not all(0 <= index < len(shapes) for index in sources):
        cause = f"{key}={section.word(key)} names a layer that does not come before this one ({len(shapes)})"
        raise section.error(key, cause, "Count layers from 0, or backwards with a minus sign")
    return sources


def _check_same_size(section: Section, key: str, shapes: Sequence[Shape]) -> None:
    if len({shape[1:] for shape in shapes}) > 1:
        sizes = " and ".join(f"{shape.width}×{shape.height}" for shape in shapes)
        remedy = f"Check '{key}', and make width, height and resize_step multiples of the network's stride"
        raise section.error(key, f"[{section.kind}] joins maps of {sizes}", remedy)


def _route(section: Section, _: Shape, shapes: Sequence[Shape]) -> tuple[Layer, Shape]:
    sources = _sources(section, "layers", shapes)
    layer = Route(sources, section.integer("groups", 1, low=1), section.integer("group_id", 0))
    inputs = [shapes[index] for index in sources]
    _check_same_size(section, "layers", inputs)
    if layer.group_id >= layer.groups or any(shape.channels % layer.groups for shape in inputs):
        cause = f"cannot take group {layer.group_id} of {layer.groups} from this layer's inputs"
        raise section.error("groups", cause, "Make groups divide their channels, and group_id smaller than it")
    return layer, inputs[0]._replace(channels=sum(shape.channels // layer.groups for shape in inputs))


def _shortcut(section: Section, source: Shape, shapes: Sequence[Shape]) -> tuple[Layer, Shape]:
    sources = _sources(section, "from", shapes)
    _check_same_size(section, "from", [source, *(shapes[index] for index in sources)])
    return Shortcut(sources, _activation(section, "linear")), source


def _upsample(section: Section, source: Shape, _: Sequence[Shape]) -> tuple[Layer, Shape]:
    layer = Upsample(section.integer("stride", 2, low=1), section.number("scale", 1, low=-math.inf))
    return layer, Shape(source.channels, source.height * layer.stride, source.width * layer.stride)


def _dropout(section: Section, source: Shape, _: Sequence[Shape]) -> tuple[Layer, Shape]:
    return Dropout(section.number("probability", 0.2, high=0.999)), source


def _head(section: Section, source: Shape, _: Sequence[Shape]) -> tuple[Layer, Shape]:
    count = section.integer("num", 1, low=1)
    sides = section.numbers("anchors")
    if len(sides) < 2 * count or min(sides) <= 0:
        cause = f"num={count} needs {2 * count} positive numbers in anchors, which has {len(sides)} numbers"
        raise section.error("anchors", cause, "List a width and a height for each anchor")
    if len(sides) > 2 * count:
        areas = list(map(mul, sides[::2], sides[1::2]))
        if len(sides) % 2 or areas != sorted(areas):  # Real anchors come in pairs, from small to large.
            cause = f"num={count} needs {2 * count} numbers in anchors, which has {len(sides)}, as with decimal commas"
            raise NotANumber(section.error("anchors", cause, "Write decimal points, or correct num"))
        section.warn("anchors", f"as in Darknet, only the first num={count} anchors are used")
    mask = section.integers("mask") if "mask" in section.entries else tuple(range(count))
    if not all(0 <= index < count for index in mask):
        raise section.error("mask", f"mask names an anchor beyond num={count}", f"Use 0 to {count - 1}")
    head = Head(
        classes=section.integer("classes", 20, low=1),
        anchors=tuple(zip(sides[0 : 2 * count : 2], sides[1 : 2 * count : 2], strict=True)),
        mask=mask,
        new_coords=section.flag("new_coords"),
        scale_x_y=section.number("scale_x_y", 1),
        iou_loss=_choice(section, "iou_loss", "mse", ("mse", "iou", "giou", "diou", "ciou"), "iou"),
        iou_normalizer=section.number("iou_normalizer", 0.75),
        obj_normalizer=section.number("obj_normalizer", 1),
        delta_normalizer=section.number("delta_normalizer", 1),
        ignore_thresh=section.number("ignore_thresh", 0.5),
        iou_thresh=section.number("iou_thresh", 1),
        max_delta=section.number("max_delta", math.inf),
        objectness_smooth=section.flag("objectness_smooth"),
        label_smooth_eps=section.number("label_smooth_eps", 0, high=1),
        nms_kind=_choice(section, "nms_kind", "default", ("default", "greedynms", "diounms"), "default"),
        beta_nms=section.number("beta_nms", 0.6),
    )
    needed = len(mask) * (5 + head.classes)
    if source.channels != needed:
        cause = f"{len(mask)} anchors and {head.classes} classes need {needed} channels, not {source.channels}"
        raise HeadMismatch(section.error("classes", cause, f"Set filters={needed} in the [convolutional] above"))
    return head, source


_READERS: dict[str, Callable[[Section, Shape, Sequence[Shape]], tuple[Layer, Shape]]] = {
    "convolutional": _convolution,
    "maxpool": _maxpool,
    "route": _route,
    "shortcut": _shortcut,
    "upsample": _upsample,
    "dropout": _dropout,
    "yolo": _head,
}
