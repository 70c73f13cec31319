import errno
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pymlxc.common.atomic import atomic_file, atomic_folder, remove_abandoned, write_json

OLD = {"weights": "old", "config": "old", "stale": "old", "logs/run": "mine"}
NEW = {"weights": "new", "config": "new", "logs/run": "mine"}
# Writes NEW, and kills itself just before its n-th change to the file system.
KILLED_WRITER = """
import os, signal, sys
from pymlxc.common.atomic import atomic_folder

os.fsync = lambda descriptor: None  # a kill loses nothing that was written

def run(target, countdown):
    def hook(event, arguments):
        nonlocal countdown
        if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link"):
            countdown -= 1
            if countdown == 0:
                os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)
    with atomic_folder(target, obsolete=["stale"]) as staging:
        (staging / "weights").write_text("new")
        (staging / "config").write_text("new")

for step, target in enumerate(sys.argv[1:], 1):
    if os.fork() == 0:
        run(target, step)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def content(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def make_old(folder, files=OLD):
    (folder / "logs").mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def write_new(folder):
    with atomic_folder(folder, obsolete=["stale", "weights"]) as staging:
        (staging / "weights").write_text("new")
        (staging / "config").write_text("new")


def test_a_file_appears_only_when_it_is_whole(tmp_path):
    path = tmp_path / "deep" / "file"
    with atomic_file(path, mode=0o600) as stream:
        stream.write(b"new")
        assert not path.exists()
    assert path.read_bytes() == b"new"
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_a_failure_keeps_the_old_file_and_folder_and_leaves_nothing_else(tmp_path, error):
    folder = make_old(tmp_path / "run")
    with pytest.raises(type(error)), atomic_file(folder / "weights") as stream:
        stream.write(b"half")
        raise error
    with pytest.raises(type(error)), atomic_folder(folder) as staging:
        (staging / "weights").write_text("half")
        raise error
    assert content(folder) == OLD
    assert os.listdir(tmp_path) == ["run"]


def test_a_failed_write_names_the_target(tmp_path):
    with pytest.raises(OSError) as caught, atomic_folder(tmp_path / "run"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert caught.value.filename == str(tmp_path / "run")


def test_a_folder_keeps_its_identity_and_unrelated_files(tmp_path, monkeypatch):
    folder = make_old(tmp_path / "run")
    folder.chmod(0o750)
    monkeypatch.chdir(folder)
    write_new(".")
    assert content(folder) == NEW
    assert os.path.samefile(".", folder)
    assert folder.stat().st_mode & 0o777 == 0o750
    assert os.listdir(tmp_path) == ["run"]


def test_a_link_to_a_folder_stays_a_link(tmp_path):
    (tmp_path / "link").symlink_to(make_old(tmp_path / "run"))
    write_new(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert content(tmp_path / "run") == NEW


def test_files_get_the_permissions_that_the_umask_leaves(tmp_path):
    before = os.umask(0o002)
    try:
        write_json(tmp_path / "file", {})
    finally:
        os.umask(before)
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o664


@pytest.mark.parametrize("failing", range(4))
def test_a_failure_among_the_renames_is_undone(tmp_path, monkeypatch, failing):
    folder, rename, calls = make_old(tmp_path / "run"), Path.replace, itertools.count()

    def flaky(source, target):
        (folder / "logs/run").write_text("mine")  # Another program's file is always in place.
        if next(calls) == failing:
            raise OSError(errno.EIO, "failed")
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", flaky)
    with pytest.raises(OSError, match="failed"):
        write_new(folder)
    assert content(folder) == OLD


@pytest.mark.parametrize("changes", ["one file", "several"])
def test_a_kill_at_any_step_never_mixes_the_old_with_the_new(tmp_path, changes):
    old = OLD if changes == "several" else NEW | {"weights": "old"}
    folders = [make_old(tmp_path / str(step) / "run", old) for step in range(24)]
    command = [sys.executable, "-c", KILLED_WRITER, *folders]
    codes = [int(code) for code in subprocess.check_output(command).split()]
    assert codes[0] == -signal.SIGKILL and codes[-1] == 0
    states = [{n: text for n, text in content(f).items() if n[0] != "."} for f in folders]
    assert old in states and NEW in states
    for folder, state in zip(folders, states, strict=True):
        assert state in (old, NEW)
        remove_abandoned(folder, after_seconds=0)
        assert content(folder) == state and not any(p.is_symlink() for p in folder.iterdir())


@pytest.mark.parametrize("missing", ["link", "symlink"])
def test_a_file_system_without_links_takes_new_files_and_folders(tmp_path, monkeypatch, missing):
    def refuse(*arguments, **keywords):
        raise OSError(errno.EPERM, "not supported")

    folder = make_old(tmp_path / "run")
    monkeypatch.setattr(*((os, "link") if missing == "link" else (Path, "symlink_to")), refuse)
    with atomic_folder(folder, obsolete=["stale"]) as staging:
        make_old(staging, {"weights": "new", "logs/other": "new"})
    assert content(folder) == {"weights": "new", "config": "old", "logs/other": "new"}


def test_the_next_writer_clears_what_a_killed_one_left_but_not_a_live_one(tmp_path):
    abandoned = tmp_path / ".run.0123abcd.partial"
    abandoned.mkdir()
    with atomic_folder(tmp_path / "run") as live:
        for folder in (abandoned, live.parent):
            os.utime(folder, (0, 0))
        write_new(tmp_path / "run")
        assert live.exists() and not abandoned.exists()


def test_a_file_and_a_folder_do_not_replace_each_other(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(NotADirectoryError):
        write_new(tmp_path / "file")
    with pytest.raises(IsADirectoryError):
        write_json(tmp_path, {})
    assert content(tmp_path) == {"file": "mine"}
