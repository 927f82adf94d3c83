"""The probe as a scikit-learn classifier."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from probestore.errors import ProbestoreError
from probestore.kernels.arrays import as_array
from probestore.probes.linear import LinearProbe
from probestore.probes.logistic import fit_probes


class ProbeClassifier(ClassifierMixin, BaseEstimator):
    """Standardisation and L2 logistic regression, as in `fit_probes`. It also takes tensors, bfloat16 included.

    After `fit`, `probe_` is the `LinearProbe`.

    Args:
        C: The inverse regularisation strength.
        balanced: Give all classes the same total weight.

    Raises:
        ValueError: From any method, for invalid input, as scikit-learn expects.

    Example:
        accuracy = ProbeClassifier(C=0.1).fit(x_train, y_train).score(x_test, y_test)
    """

    def __init__(self, C: float = 0.01, balanced: bool = False) -> None:
        self.C = C
        self.balanced = balanced

    @classmethod
    def from_probe(cls, probe: LinearProbe) -> ProbeClassifier:
        """A fitted classifier around an existing probe, such as a guard's."""
        classifier = cls()
        classifier.probe_, classifier.classes_ = probe, np.array(probe.classes)
        classifier.n_features_in_ = probe.weights.shape[1]
        return classifier

    def fit(self, X: Any, y: Any) -> ProbeClassifier:
        X, y = validate_data(self, _convert_tensor(X), _convert_tensor(y), dtype=[np.float32, np.float64])
        check_classification_targets(y)
        classes = np.unique(y)
        if len(classes) < 2:
            raise ValueError("a probe needs rows of two classes or more, and y has only one class")
        try:
            (self.probe_,) = fit_probes(X, y, [self.C], balanced=self.balanced)
        except ProbestoreError as error:
            raise ValueError(str(error)) from None
        self.classes_ = classes
        return self

    def decision_function(self, X: Any) -> NDArray:
        features = self._validate_features(X)
        return self.probe_.margin_for(features, 1) if len(self.classes_) == 2 else self.probe_.logits(features)

    def predict_proba(self, X: Any) -> NDArray:
        features = self._validate_features(X)
        return self.probe_.probabilities(features)

    def predict(self, X: Any) -> NDArray:
        features = self._validate_features(X)
        return self.classes_[self.probe_.decide(features)[0]]

    def _validate_features(self, X: Any) -> NDArray:
        check_is_fitted(self)
        return validate_data(self, _convert_tensor(X), dtype=np.float32, order="C", reset=False)


def _convert_tensor(values: Any) -> Any:
    return as_array(values) if isinstance(values, torch.Tensor) else values
