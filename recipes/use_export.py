"""Classify pictures with an exported run. Needs numpy, Pillow, and onnxruntime or torch, but not this package.

python recipes/use_export.py model.onnx one.jpg two.jpg
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps


def prepare(path: str, rule: dict[str, Any]) -> np.ndarray:
    """For 8-bit pictures without transparency."""
    if rule["side"] == "longer":
        raise SystemExit("This backbone pads its pictures, which this example does not. docs/images.md has the rule.")
    image, pixels, size = ImageOps.exif_transpose(Image.open(path)).convert("RGB"), rule["pixels"], rule["center_crop"]
    width, height = (pixels if rule["side"] == "both" else side * pixels // min(image.size) for side in image.size)
    image = image.resize((width, height), Image.Resampling[rule["filter"].upper()])
    left, top = round((width - size) / 2), round((height - size) / 2)
    return np.asarray(image.crop((left, top, left + size, top + size)), np.float32).transpose(2, 0, 1) / 255


def probabilities(model: Path, images: np.ndarray) -> list[list[float]]:
    if model.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        return session.run(["probabilities"], {"images": images})[0].tolist()
    import torch

    return torch.export.load(model).module()(torch.from_numpy(images)).tolist()


def main() -> None:
    if len(sys.argv) < 3:
        raise SystemExit(__doc__)
    model, paths = Path(sys.argv[1]), sys.argv[2:]
    description = json.loads(model.with_suffix(".json").read_text(encoding="utf-8"))
    images = np.stack([prepare(path, description["resize"]) for path in paths])
    for path, row in zip(paths, probabilities(model, images), strict=True):
        print(json.dumps({"path": path, "probabilities": dict(zip(description["classes"], row, strict=True))}))


if __name__ == "__main__":
    main()
