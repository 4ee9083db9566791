"""A validation pass for PyTorch: exact top-k accuracy and loss, without disturbing training."""

from .loop.model.positions import next_token, per_position
from .loop.model.restrict import Restricted
from .loop.predict import predict
from .loop.validate import validate
from .loop.validator import Validator
from .recipes import Recipe
from .scoring.comparison import compare
from .scoring.result import Result
from .scoring.tally import Tally
from .sources.checkpoints import load_checkpoint
from .sources.datasets import load_dataset
from .sources.image_files import ImageFiles
from .sources.images import ImageSet
from .sources.models import load_model
from .sources.predictions import read_predictions
from .sources.split import split
from .views.curves import plot_calibration
from .views.gallery import plot_predictions
from .views.plots import plot_confusion, plot_history
from .views.predictions import write_predictions
from .views.report import write_report

__all__ = [
    "ImageFiles",
    "ImageSet",
    "Recipe",
    "Restricted",
    "Result",
    "Tally",
    "Validator",
    "compare",
    "load_checkpoint",
    "load_dataset",
    "load_model",
    "next_token",
    "per_position",
    "plot_calibration",
    "plot_confusion",
    "plot_history",
    "plot_predictions",
    "predict",
    "read_predictions",
    "split",
    "validate",
    "write_predictions",
    "write_report",
]
