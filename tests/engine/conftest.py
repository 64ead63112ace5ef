import pytest


@pytest.fixture(scope="session")
def engine():
    """The runtime in this process. Its hooks are in TensorFlow only while it runs a program."""
    from support import in_process

    return in_process.started()
