"""export: a checkpoint as standard operators, for programs that do not import prcn."""

import json
from importlib.util import find_spec
from pathlib import Path

import torch

from prcn.errors import SettingsError
from prcn.ops import set_backend
from prcn.runs.metadata import metadata_of
from prcn.runs.writing import replacing

from . import parser_for
from .loading import image_shape, load, require_classifier


def run(command: str, arguments: list[str]) -> None:
    parser = parser_for(command)
    parser.add_argument("checkpoint")
    parser.add_argument(
        "--output", type=Path, required=True, help="FILE.onnx, or FILE.pt2 for torch.export"
    )
    options = parser.parse_args(arguments)
    output = options.output.expanduser()
    if output.suffix not in (".onnx", ".pt2"):
        raise SettingsError(f"--output must end in .onnx or .pt2, got {output}.")
    if output.suffix == ".onnx" and not find_spec("onnxscript"):
        raise SettingsError(
            "ONNX export needs more packages. Run: pip install onnx 'onnxscript>=0.6'"
        )

    model = require_classifier(load(options.checkpoint), "export")
    set_backend(model, "reference")
    example = torch.zeros(2, *image_shape(model))
    free_batch = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (example,), dynamic_shapes=free_batch)
    classes = json.dumps(model.classes)
    with replacing(output) as partial:
        if output.suffix == ".pt2":
            torch.export.save(program, partial, extra_files={"classes": classes})
        else:
            onnx = torch.onnx.export(
                program,
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=free_batch,
                verbose=False,
            )
            assert onnx is not None
            onnx.model.metadata_props["classes"] = classes
            onnx.save(partial, external_data=False)
    sizes = ", ".join(map(str, model.image_shape))
    values = (
        "scaled as its data module gave them"
        if metadata_of(model).loader_scaling
        else "from 0 to 1"
    )
    print(f"Wrote {output}. It takes float32 images of shape (batch, {sizes}), {values}.")
