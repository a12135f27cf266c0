"""Which cases of a test run."""

import pytest


def exhaustive_among(names, repeats):
    return [pytest.param(name, marks=pytest.mark.exhaustive) if name in repeats else name for name in names]


def selected_parameters(request):
    """Of each selected test that uses the requesting fixture, so that it prepares no other case."""
    items = (item for item in request.session.items if item.module is request.module)
    return [item.callspec.params for item in items if request.fixturename in item.fixturenames]
