"""A validation pass for PyTorch: exact top-k accuracy and loss, without disturbing training."""

from .loop.check import Finding, Findings, check
from .loop.data.cache import Cache
from .loop.distributed.collectives import RankFailed
from .loop.model.tokens import next_token, per_position
from .loop.model.wrappers import Restricted
from .loop.predict import predict
from .loop.validate import validate
from .loop.validator import Validator
from .questions import Question
from .recipes import Recipe
from .scoring.comparison import Comparison, compare
from .scoring.result import Result
from .scoring.samples import Predictions, Samples
from .scoring.tally import Tally
from .scoring.thresholds import Threshold
from .sources.images.builtin import load_dataset
from .sources.images.image_files import ImageFiles
from .sources.images.image_set import ImageSet
from .sources.models.checkpoint import Loaded, load_checkpoint
from .sources.models.load import load_model
from .sources.models.model import Model
from .sources.predictions import read_predictions
from .sources.split import split
from .views.curves import plot_calibration
from .views.gallery import plot_predictions
from .views.plots import plot_confusion, plot_history
from .views.predictions import write_predictions
from .views.report import write_report

__version__ = "0.1.0"

__all__ = [
    "Cache",
    "Comparison",
    "Finding",
    "Findings",
    "ImageFiles",
    "ImageSet",
    "Loaded",
    "Model",
    "Predictions",
    "Question",
    "RankFailed",
    "Recipe",
    "Restricted",
    "Result",
    "Samples",
    "Tally",
    "Threshold",
    "Validator",
    "check",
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
