"""``lightning-ctc export``: a model that runs without this package, and a JSON file that says how to feed it."""

import json
import logging
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ctc._checks import import_extra
from lightning_ctc._files import replacing
from lightning_ctc.app.classifier import ImageClassifier
from lightning_ctc.app.run_folder import check_writable, write_text
from lightning_ctc.app.trained import load_model

EXPORT_FORMAT = 1
TOLERANCE = 1e-4
Exported = Callable[[Tensor], Tensor]


class Probabilities(nn.Module):
    """RGB from 0 to 1 in, probabilities out. The run's correction for the prior is in the head's bias."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: ImageClassifier) -> None:
        super().__init__()
        self.layers = nn.Sequential(model.backbone, model.bottleneck, model.head)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(model.hparams["preprocessing"][name]).float().view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return self.layers((images - self.mean) / self.std).softmax(1)


def export(run: Path, output: Path, target: str | None = None) -> None:
    save = {".pt2": _save_pt2, ".onnx": _save_onnx}.get(output.suffix)
    if save is None:
        raise ValueError(f"--output {output} must end in .pt2, for PyTorch, or in .onnx.")
    beside = output.with_suffix(".json")
    for path in (output, beside):
        check_writable(path)
    if beside.is_file() and b'"export_format"' not in beside.read_bytes():
        raise ValueError(f"{beside} would be replaced, and is no export's description. Choose another --output.")
    classifier = load_model(run, "cpu", target=target)
    model, description = Probabilities(classifier).eval(), describe(classifier)
    images = torch.rand(3, *description["input"]["shape"][1:], generator=torch.Generator().manual_seed(0))
    output.parent.mkdir(parents=True, exist_ok=True)
    with replacing(output) as temporary, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The exporters' notes on their own internals.
        try:
            exported = save(model, images[:2], temporary)
            # Other batch sizes than the one that was traced.
            for batch in (images[:1], images):
                torch.testing.assert_close(exported(batch), model(batch), atol=TOLERANCE, rtol=0)
        except (RuntimeError, AssertionError) as error:
            raise ValueError(
                f"{classifier.hparams['backbone']} could not be exported faithfully as {output.suffix}, so nothing was"
                f" written. Try the other format, or `lightning_ctc.app.Predictor`. The cause: {str(error)[:600]}"
            ) from error
        write_text(beside, json.dumps(description, indent=2) + "\n")
    print(f"Wrote {output}; its classes and the rule for resizing pictures are in {beside}.")


def describe(model: ImageClassifier) -> dict[str, Any]:
    settings = model.hparams["preprocessing"]
    size = settings["input_size"][-1]
    side = {"squash": "both", "border": "longer"}.get(settings["crop_mode"], "shorter")
    resize = {"side": side, "pixels": math.floor(size / settings["crop_pct"]), "filter": settings["interpolation"]}
    resize["center_crop"] = size
    if side == "longer":
        resize["pad_color"] = [round(255 * value) for value in settings["mean"]]
    return {
        "export_format": EXPORT_FORMAT,
        "classes": model.hparams["classes"],
        "input": {"name": "images", "shape": [None, 3, size, size], "values": "float32 RGB from 0 to 1"},
        "output": {"name": "probabilities", "shape": [None, len(model.hparams["classes"])]},
        "resize": resize,
        "pixel_range": model.hparams["pixel_range"],
    }


def _trace(model: nn.Module, example: Tensor) -> torch.export.ExportedProgram:
    return torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim("batch")},), strict=False)


def _save_pt2(model: nn.Module, example: Tensor, path: Path) -> Exported:
    torch.export.save(_trace(model, example), path)
    return torch.export.load(path).module()


def _save_onnx(model: nn.Module, example: Tensor, path: Path) -> Exported:
    import_extra("onnxscript", "onnx")
    runtime = import_extra("onnxruntime", "onnx")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    names: dict[str, Any] = {"input_names": ["images"], "output_names": ["probabilities"]}
    program: Any = torch.onnx.export(_trace(model, example), (), dynamo=True, verbose=False, **names)
    path.write_bytes(program.model_proto.SerializeToString())  # One file, with no weights beside it.
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
