"""Makes sure that a model sees an image as a viewer shows it."""

from typing import Any

import numpy as np
from PIL import Image

from vllm_backend_plugin.patching import Method, PatchSet

DEPTH_PATCHES = PatchSet("vLLM clips samples of more than 8 bits to 255, so such images are white.")

_BITS_PER_SAMPLE, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0  # TIFF's tags, and a value of one


@DEPTH_PATCHES.wraps("vllm.multimodal.media.image.normalize_image")
@DEPTH_PATCHES.wraps("vllm.multimodal.parse.normalize_image")
def _reduce_image(original: Method, image: Image.Image) -> Image.Image:
    """Scales a greyscale image of over 8 bits down to 8. Pillow does so itself for colour."""
    upright = original(image)
    if image.mode != "F" and not image.mode.startswith("I"):
        return upright
    samples, tags = np.asarray(upright), getattr(image, "tag_v2", {})
    grey = _to_8_bits(samples, white=2**12 - 1 if tags.get(_BITS_PER_SAMPLE) == (12,) else None)
    reduced = Image.fromarray(~grey if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else grey)
    if (transparent := image.info.get("transparency")) is not None:
        reduced.putalpha(Image.fromarray(samples != transparent))
    return reduced


@DEPTH_PATCHES.wraps("vllm.multimodal.parse.MultiModalDataParser._parse_image_data")
def _reduce_arrays(original: Method, self: Any, data: Any) -> Any:
    def reduced(item: Any) -> Any:
        is_deep = isinstance(item, np.ndarray) and item.dtype == np.uint16
        return _to_8_bits(item) if is_deep else item

    return original(self, list(map(reduced, data)) if isinstance(data, list) else reduced(data))


def _to_8_bits(samples: np.ndarray, white: float | None = None) -> np.ndarray:
    black, white = (0, white) if white else _black_and_white(samples)
    scaled = (samples.astype(np.float32) - black) * (255 / (white - black))
    return np.nan_to_num(scaled, copy=False).clip(0, 255).round().astype(np.uint8)


def _black_and_white(samples: np.ndarray) -> tuple[float, float]:
    """Returns the values of black and white, inferring them for floats and 32-bit integers."""
    if samples.dtype.itemsize == 2:
        return 0, 2**16 - 1
    finite = samples[np.isfinite(samples)]
    least, most = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    usual = [1] if samples.dtype.kind == "f" else []
    if (finite == finite.round()).all():
        usual += [2**8 - 1, 2**16 - 1]
    for white in usual:
        if least >= 0 and most <= white:
            return 0, white
    return least, most if most > least else least + 1
