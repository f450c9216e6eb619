"""The format in which a transform receives images, as plain values that are stored with a detector."""

from dataclasses import dataclass
from typing import Literal

WHITE_LEVEL_8_BIT = 255
WHITE_LEVEL_16_BIT = 65535
WHITE_LEVEL_FLOAT = 1

Container = Literal["pillow", "array", "tensor"]


@dataclass(frozen=True)
class ImageFormat:
    """What a transform receives. `ImageFormat(**asdict(image_format))` restores it, also from JSON.

    Attributes:
        container: A Pillow image, a (height, width[, channels]) array, or a ([channels, ]height, width)
            tensor.
        mode: The mode of a Pillow image. None for the other containers.
        channel_count: The size of the channel dimension, or None if there is no such dimension.
        dtype: The name of the pixels' NumPy dtype.
        white_level: The value of a white pixel: 255 for 8 bits, 65535 for 16 bits, or 1 for floats in [0, 1].
        keyword: The keyword under which the transform takes and returns it, as Albumentations' `image`.
        applies_exif_orientation: Whether images are rotated according to their EXIF orientation.
        size: The (width, height) of the least square validation image that was examined, or None if unknown.
        has_variable_shape: Whether validation samples differ in shape, so that no image is cropped to fit.
        requires_loader: Whether the dataset's `loader` returned pixels that Pillow does not reproduce.
    """

    container: Container = "pillow"
    mode: str | None = "RGB"
    channel_count: int | None = 3
    dtype: str = "uint8"
    white_level: int = WHITE_LEVEL_8_BIT
    keyword: str | None = None
    applies_exif_orientation: bool = True
    size: tuple[int, int] | None = None
    has_variable_shape: bool = False
    requires_loader: bool = False

    def __post_init__(self) -> None:
        if self.size is not None:  # JSON restores a tuple as a list
            object.__setattr__(self, "size", tuple(self.size))
