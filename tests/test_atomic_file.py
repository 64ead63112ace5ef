"""The one way in which tf-dap writes a file."""

import stat

import pytest

from tf_dap import atomic_file


def test_the_old_file_stays_until_the_new_one_is_whole(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(b"old")
    with pytest.raises(ZeroDivisionError), atomic_file.replacing(path) as file:
        file.write(b"half")
        raise ZeroDivisionError
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [("data", b"old")]

    with atomic_file.replacing(path, permissions=0o600) as file:
        file.write(b"new")
        assert path.read_bytes() == b"old"
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [("data", b"new")]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
