"""The `pycharm` fixture. The test files that import it share one debugged process."""

import pytest

from support.pycharm import PyCharmSession

MARKS = [pytest.mark.core, pytest.mark.xdist_group("pycharm")]
_sessions = []


@pytest.fixture(name="pycharm")
def pycharm_fixture(request, tmp_path_factory):
    if not (_sessions and _sessions[-1].is_idle):  # or a test left it unusable
        _sessions.append(PyCharmSession(tmp_path_factory.getbasetemp()))
        request.config.add_cleanup(_sessions[-1].__exit__)
    session = _sessions[-1]
    yield session
    print(session.output())  # shown on a failure
    if not session.is_idle and session.stop is not None:
        session.finish()
    assert "tf-dap: Internal" not in session.output()
    assert "PYDEV DEBUGGER WARNING" not in session.output()
