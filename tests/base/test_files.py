import pytest

from otel_ml._base.files import atomic_write, open_output


@pytest.mark.parametrize("write", [atomic_write, open_output])
def test_a_write_that_fails_leaves_the_earlier_file_and_no_draft(tmp_path, write):
    path = tmp_path / "folder" / "file"
    path.parent.mkdir()
    path.write_bytes(b"old")

    with pytest.raises(KeyboardInterrupt), write(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt

    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_a_named_draft_that_a_kill_left_is_replaced(tmp_path):
    path, draft = tmp_path / "file", tmp_path / "file.tmp"
    draft.write_bytes(b"left over")

    with atomic_write(path, durable=True, draft=draft) as file:
        file.write(b"new")

    assert path.read_bytes() == b"new"
    assert not draft.exists()


def test_only_a_users_output_gets_its_folder_made(tmp_path):
    path = tmp_path / "deleted" / "file"
    with pytest.raises(FileNotFoundError), atomic_write(path):
        pass

    with open_output(path) as file:
        file.write(b"new")

    assert path.read_bytes() == b"new"


def test_a_users_output_keeps_its_link_and_its_mode(tmp_path):
    path, link = tmp_path / "file", tmp_path / "link"
    path.touch(mode=0o600)
    link.symlink_to(path)

    with open_output(link) as file:
        file.write(b"new")

    assert link.is_symlink()
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)
