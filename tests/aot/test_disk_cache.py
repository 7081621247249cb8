"""What the kernel cache gives back, whatever has happened to its folder."""

import errno
import os
import resource
import signal
import stat
import time

import pytest

from jaxflash._aot import disk_cache
from jaxflash._aot.binary import Binary, Descriptor

KEY, OTHER = "a" * 64, "b" * 64
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")  # The children touch no thread's state.


def binary(fill=b"\n", size=1000):
    return Binary("kernel", 384, 1024, [Descriptor(7, 0, [2, 3], [4, 5], 128, [64, 64])], [1, 6], fill * size)


@pytest.fixture
def entry(tmp_path):
    disk_cache.write(tmp_path, KEY, binary())
    (path,) = tmp_path.iterdir()
    return path


def in_a_child(work):
    if not (child := os.fork()):
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return child


def test_an_entry_comes_back_and_is_private(tmp_path):
    disk_cache.write(home := tmp_path / "new" / "cache", KEY, binary())
    assert disk_cache.read(home, KEY) == binary() and disk_cache.read(home, OTHER) is None
    assert [stat.S_IMODE(x.stat().st_mode) for x in (home, *home.iterdir())] == [0o700, 0o600]


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "torn": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "a bit of the cubin": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x0b"),
    "a number of the launch": lambda path: path.write_bytes(path.read_bytes().replace(b"384", b"512")),
    "writable by its group": lambda path: path.chmod(0o620),
    "writable by all": lambda path: path.chmod(0o602),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_absent_and_is_replaced(damage, entry):
    DAMAGE[damage](entry)
    assert disk_cache.read(entry.parent, KEY) is None
    disk_cache.write(entry.parent, KEY, binary())
    assert disk_cache.read(entry.parent, KEY) == binary()


def test_the_entry_of_another_kernel_is_absent(entry):
    entry.rename(entry.with_stem(OTHER))
    assert disk_cache.read(entry.parent, OTHER) is None


def test_the_entry_of_another_user_is_absent(entry, monkeypatch):
    if os.geteuid() == 0:
        os.chown(entry, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert disk_cache.read(entry.parent, KEY) is None


def test_a_read_only_cache_serves(entry, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "read-only file system")

    for name in ("utime", "replace", "mkdir"):
        monkeypatch.setattr(os, name, refuse)
    disk_cache.write(entry.parent, OTHER, binary())
    assert disk_cache.read(entry.parent, KEY) == binary() and [*entry.parent.iterdir()] == [entry]


def test_a_full_disk_leaves_nothing_behind(tmp_path):
    def write():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        disk_cache.write(tmp_path, KEY, binary())

    assert os.waitpid(in_a_child(write), 0)[1] == 0 and not [*tmp_path.iterdir()]


def test_a_file_in_place_of_the_folder_raises_nothing(entry):
    disk_cache.write(entry, KEY, binary())
    assert disk_cache.read(entry, KEY) is None


def test_eight_writers_that_are_killed_never_tear_an_entry(tmp_path):
    versions = [binary(bytes([rank]), 1 << 20) for rank in range(8)]

    def keep_writing(version):
        while True:
            disk_cache.write(tmp_path, KEY, version)

    disk_cache.write(tmp_path, KEY, versions[0])
    for child in [in_a_child(lambda x=x: keep_writing(x)) for x in versions]:
        try:
            time.sleep(0.03)
            found = disk_cache.read(tmp_path, KEY)
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        versions.append(found)
    assert all(x in versions[:8] for x in (*versions[8:], disk_cache.read(tmp_path, KEY)))


def test_what_was_used_longest_ago_makes_room_and_other_files_stay(entry, monkeypatch):
    home = entry.parent
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 2 * entry.stat().st_size)
    disk_cache.write(home, OTHER, binary())
    (home / f"{KEY}.kernel.x1_y.part").write_bytes(bytes(100))
    (home / "notes.kernel").write_bytes(bytes(10_000))
    for path in home.iterdir():
        os.utime(path, (0, 0))
    disk_cache.read(home, KEY)
    disk_cache.write(home, "c" * 64, binary())
    assert {x.name for x in home.iterdir()} == {entry.name, "c" * 64 + ".kernel", "notes.kernel"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, "/home/someone/.cache/jaxflash"),
        ({"XDG_CACHE_HOME": "/caches"}, "/caches/jaxflash"),
        ({"XDG_CACHE_HOME": "/caches", "JAXFLASH_CACHE_DIR": "~/kernels"}, "/home/someone/kernels"),
        ({"JAXFLASH_CACHE_DIR": ""}, "None"),
    ],
)
def test_where_it_is(environment, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": "/home/someone"} | environment)
    assert str(disk_cache.folder()) == expected
