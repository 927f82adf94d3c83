import pytest
import torch

from probestore.kernels.checked_route import CheckedRoute


def raise_error(error):
    raise error


def test_each_variant_is_checked_once(caplog):
    checked = []
    route = CheckedRoute("negation", lambda value: -value, lambda variant: checked.append(variant) or variant == "good")
    assert [route.run((variant,), 1) for variant in ["good", "bad"] * 2] == [-1, None] * 2
    assert checked == ["good", "bad"]
    assert caplog.messages == ["negation is disabled for bad: its results differ from the reference route's"]


@pytest.mark.parametrize(("error", "is_disabled"), [(RuntimeError("a\nb"), True), (torch.OutOfMemoryError(), False)])
def test_any_error_but_out_of_memory_disables_the_route(caplog, error, is_disabled):
    route = CheckedRoute("call", lambda function: function(), lambda _: True)
    assert route.run((0,), lambda: raise_error(error)) is None
    assert route.run((0,), lambda: 1) == (None if is_disabled else 1)
    assert caplog.messages == ["call is disabled for 0: a"] * is_disabled
