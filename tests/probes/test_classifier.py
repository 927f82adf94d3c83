import numpy as np
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from probestore.probes import ProbeClassifier, fit_probes
from testing.logistic_reference import generate_synthetic_rows


@parametrize_with_checks([ProbeClassifier()])
def test_scikit_learn_contract(estimator, check):
    check(estimator)


def test_grid_search_over_a_pipeline():
    x, y = generate_synthetic_rows(200, 8, noise=0)
    search = GridSearchCV(make_pipeline(PCA(), ProbeClassifier()), {"probeclassifier__C": [1e-6, 10.0]}, cv=2)
    assert search.fit(x.float().numpy(), y).best_params_ == {"probeclassifier__C": 10.0}
    assert search.best_score_ > 0.9


def test_wraps_the_same_probe_as_fit_probes():
    x, y = generate_synthetic_rows(100, 8, class_count=3)
    names = np.array(["x", "y", "z"])[y]
    fitted, wrapped = ProbeClassifier(C=0.5).fit(x, names), ProbeClassifier.from_probe(fit_probes(x, names, 0.5)[0])
    np.testing.assert_allclose(fitted.predict_proba(x), wrapped.predict_proba(x), atol=1e-5)
    assert np.array_equal(fitted.predict(x), wrapped.predict(x))
