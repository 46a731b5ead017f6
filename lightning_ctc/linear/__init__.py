"""scikit-learn estimators: the linear CIC and CTC of Gong et al. 2016, and the correction around any classifier."""

from lightning_ctc._checks import import_extra

import_extra("sklearn", "linear")

from lightning_ctc.linear._classifier import CTCClassifier  # noqa: E402
from lightning_ctc.linear._corrected import PriorCorrectedClassifier  # noqa: E402
from lightning_ctc.linear._regressor import CTCRegressor  # noqa: E402

__all__ = ["CTCClassifier", "CTCRegressor", "PriorCorrectedClassifier"]
