import errno
import os
import stat
import subprocess
import sys

import filelock
import pytest

from rfkernels._io.files import atomic_write


def write(path, content, then=None):
    with atomic_write(path) as file:
        file.write(content)
        if then is not None:
            raise then


def test_the_old_file_stands_until_the_new_one_is_whole(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with atomic_write(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failed_write_leaves_no_trace(tmp_path, error):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(error):
        write(path, b"new", then=error)
    assert path.read_bytes() == b"old"
    assert os.listdir(tmp_path) == ["file"]


def test_a_draft_is_removed_only_once_its_writer_is_dead(tmp_path):
    path, other = tmp_path / "file[1]", tmp_path / ".file[1].notes.tmp"
    other.touch()
    source = """
import sys
from rfkernels._io.files import atomic_write
with atomic_write(sys.argv[1]):
    print(flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source, path], **pipes) as writer:
        writer.stdout.readline()
        drafts = set(tmp_path.iterdir()) - {other}
        write(path, b"first")
        assert drafts
        assert set(tmp_path.iterdir()) == {path, other, *drafts}
        writer.kill()
    write(path, b"second")
    assert set(tmp_path.iterdir()) == {path, other}


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_write_spares_another_of_the_same_process(tmp_path, monkeypatch, has_locks):
    def refuse(*arguments, **options):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    with atomic_write(path := tmp_path / "file") as file:
        file.write(b"outer")
        write(path, b"inner")
    assert path.read_bytes() == b"outer"
    assert os.listdir(tmp_path) == ["file"]


def test_permissions_are_those_of_a_plain_write(tmp_path):
    plain, path = tmp_path / "plain", tmp_path / "file"
    plain.touch()
    write(path, b"first")
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    write(path, b"second")
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_a_link_is_written_through(tmp_path):
    link = tmp_path / "link"
    link.symlink_to("file")
    write(link, b"new")
    assert link.is_symlink()
    assert (tmp_path / "file").read_bytes() == b"new"


def test_what_cannot_be_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        write(tmp_path / "pipe", b"")
    with pytest.raises(IsADirectoryError):
        write(tmp_path, b"")
    with pytest.raises(FileNotFoundError, match="No such folder"):
        write(tmp_path / "absent" / "file", b"")
    assert os.listdir(tmp_path) == ["pipe"]
