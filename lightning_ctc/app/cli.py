"""``lightning-ctc``: picks the command, and turns bad input into one line."""

import argparse
import io
import locale
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lightning.fabric.utilities.exceptions import MisconfigurationException

from lightning_ctc import __version__
from lightning_ctc._checks import import_extra
from lightning_ctc.app.finder import LOCALE_ADVICE


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        with _plain_output():
            _run(arguments)
    except UnicodeError as error:
        raise SystemExit(
            f"lightning-ctc: error: A name or a config file does not fit this locale's encoding,"
            f" {locale.getpreferredencoding(False)} ({error}). {LOCALE_ADVICE} Save config files as UTF-8."
        ) from error
    except (ValueError, OSError, FloatingPointError, ModuleNotFoundError, MisconfigurationException) as error:
        # A loader's worker puts its whole traceback before the message.
        message = str(error).strip().rpartition("\nValueError: ")[2]
        raise SystemExit(f"lightning-ctc: error: {message}") from error


def _run(arguments: list[str]) -> None:
    if arguments[:1] == ["fit"]:
        import_extra("lightning_ctc.app.fit", "images").fit(arguments[1:])
        return
    options = vars(_parser().parse_args(arguments))
    command = options.pop("command")
    if command == "demo":
        import_extra("lightning_ctc.app.demo", "demo").run_demo(**options)
    else:
        module = {"compare": "comparing", "label": "labelling", "export": "export"}.get(command, "inference")
        getattr(import_extra(f"lightning_ctc.app.{module}", "images"), command)(**options)


@contextmanager
def _plain_output() -> Iterator[None]:
    """Lines reach a file in their order, a warning is one of them, and any class name can be printed."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    usual = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"lightning-ctc: warning: {message}\n"  # type: ignore[assignment]
    try:
        with warnings.catch_warnings():
            yield
    finally:
        warnings.formatwarning = usual


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-ctc", description="Domain adaptation that allows for a change in class balance."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="adapt from MNIST to skewed UCI digits, with no download")
    demo.add_argument("--seeds", type=_positive, default=3, help="runs of each method (default: 3)")
    demo.add_argument("--steps", type=_positive, default=800, help="training steps a run (default: 800)")
    demo.add_argument("--output", type=Path, default=Path("priors.png"), help="the plot (default: priors.png)")

    commands.add_parser("fit", help="adapt a timm model from labelled images to unlabelled ones")
    predict = commands.add_parser("predict", help="write each image's label and confidence to a CSV file")
    evaluate = commands.add_parser("evaluate", help="score a run on labelled images")
    compare = commands.add_parser("compare", help="say which of two runs is more accurate, and what to label")
    label = commands.add_parser("label", help="propose 20 pictures to label, and correct the run by their labels")
    export = commands.add_parser("export", help="write a run's model for PyTorch or ONNX, to run without this package")
    for command in (predict, evaluate, label, export):
        command.add_argument("run", type=Path, help="the --output folder of `fit`")
    compare.add_argument("before", type=Path, help="a run, such as one without adaptation")
    compare.add_argument("after", type=Path, help="the run of which the verdict speaks")
    for command in (predict, evaluate, compare, label, export):
        command.add_argument("--target", help="of a run with several targets, the one whose model to use")
    for command in (predict, evaluate, compare, label):
        command.add_argument("images", type=Path, help="a folder, or a list file")
        command.add_argument("--root", type=Path, help="what a list file's paths are relative to (default: its folder)")
        command.add_argument("--path_column", help="a table's column of paths, where its header leaves that open")
        command.add_argument(
            "--pixel_range",
            type=float,
            nargs=2,
            metavar=("BLACK", "WHITE"),
            help="for pictures of over 8 bits (default: the run's own)",
        )
        command.add_argument("--batch_size", type=_positive, default=64)
        command.add_argument("--num_workers", type=int, default=0)
    for command in (evaluate, compare, label):
        command.add_argument("--label_column", help="a table's column of labels, where its header leaves that open")
    predict.add_argument("--output", type=Path, required=True, help="the CSV file: path, label, confidence")
    predict.add_argument("--probabilities", action="store_true", help="add a column p(CLASS) for each class")
    predict.add_argument(
        "--unknown_score", action="store_true", help="add a column that is higher for an image of no known class"
    )
    for command, rows in ((compare, 50), (label, 20)):
        command.add_argument("--labels", type=Path, help="the CSV file that this command wrote, with labels filled in")
        command.add_argument(
            "--output",
            type=Path,
            help="the CSV file of pictures to label (default: to_label.csv, or none with --labels)",
        )
        command.add_argument(
            "--rows", type=_positive, default=rows, help=f"how many pictures to propose (default: {rows})"
        )
    compare.add_argument("--metric", choices=["accuracy", "recall", "auroc", "brier"], default="accuracy")
    export.add_argument("--output", type=Path, required=True, help="MODEL.pt2 or MODEL.onnx; MODEL.json goes beside it")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, but got {text!r}")
    return int(text)
