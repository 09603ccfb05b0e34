"""Runs a command in a throw-away view of the file system, with no network but its own loopback.

    python -I -S sandbox.py FOLDER COMMAND...

The command sees every file as it is, and may change whatever its user may. The changes go to
overlays in memory, which vanish with its last process however that ends. Only FOLDER is the real
one, so that results can come out. If the view cannot be made, the command is not started, and
the reason is written to FOLDER/refusal.

This guards against a program's ordinary side effects, and is no defence against a hostile one. It
needs Linux 5.12, and either root or unprivileged user namespaces. It imports nothing of acccheck.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import re
import shutil
import signal
import socket
import struct
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

REFUSAL = "refusal"
# Schedulers send these to stop a job, or to make it save a checkpoint.
STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")

# From Linux's headers.
_NEW_MOUNTS, _NEW_IPC, _NEW_USER, _NEW_PIDS, _NEW_NETWORK = (1 << n for n in (17, 27, 28, 29, 30))
_NO_SUID_DEV_EXEC, _BIND, _MOVE, _RECURSIVE, _PRIVATE = 14, 1 << 12, 1 << 13, 1 << 14, 1 << 18
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
_SET_INTERFACE_FLAGS, _UP, _PR_SET_PDEATHSIG = 0x8914, 1, 1

_ROOT, _PROC, _SYS, _DEV, _SHM = map(Path, ("/", "/proc", "/sys", "/dev", "/dev/shm"))
# These bound the time and the memory that a view takes. A write that they leave out raises.
_COPIED_BYTES, _SEARCHED_ENTRIES, _ENTRIES_OF_A_FOLDER = 1 << 28, 20_000, 1000


class OverlayView:
    """Builds the copy-on-write view of the whole file system, and makes it this process's root.

    An overlay does not reach into the mounts below it, so each mount gets one of its own. An
    ordinary user may not even put one on a folder that has a mount below it. Such a folder is made
    anew, and its entries are shown one by one. Whatever takes no overlay is shown read-only.
    """

    def __init__(self, stage: Path, adopted: Iterable[Path], options: str) -> None:
        self._stage, self._root, self._options = stage, stage / "root", options
        self._adopted, self._mounts = list(adopted), _mount_points()
        self._numbers, self._room = itertools.count(), _COPIED_BYTES

    def enter(self, shared: Path) -> None:
        """`shared` stays the real folder."""
        working = Path.cwd()
        _mount("tmpfs", self._stage, "tmpfs")
        self._root.mkdir()
        _mount(self._root, self._root, flags=_BIND)
        # Without overlays all would be read-only, and no program would get far.
        for name in ("lower", "upper", "work"):
            (self._stage / name).mkdir()
        self._mount_overlay(self._stage, self._stage / "lower")
        self._show(_ROOT)
        _mount(shared, self._place(shared), flags=_BIND)
        self._name_the_host()
        os.chdir(self._root)
        _mount(".", _ROOT, flags=_MOVE)
        os.chroot(".")
        os.chdir(working)

    def _place(self, path: Path) -> Path:
        return self._root / path.relative_to(_ROOT)

    def _show(self, path: Path) -> None:
        """Shows it, and all below it, in its place. That place exists already."""
        place = self._place(path)
        below = [mount for mount in self._mounts if path in mount.parents]
        if path == _PROC:
            _mount("proc", place, "proc", _NO_SUID_DEV_EXEC)
        elif path in (_SYS, _DEV):
            _bind_read_only(path, place)  # a GPU's device file can be opened for writing even so
            if _SHM in below:
                self._show(_SHM)
        elif path.is_file():
            stand_in = self._stage / str(next(self._numbers))
            if self._copy(path, stand_in):
                _mount(stand_in, place, flags=_BIND)
            else:
                _bind_read_only(path, place)
        elif not path.is_dir():
            pass  # a socket would lead out of the view
        elif self._overlay(path, below):
            for mount in below:
                if not any(other in mount.parents for other in below) and os.path.exists(mount):
                    self._show(mount)
        elif below:
            self._rebuild(path, below)
        else:
            _bind_read_only(path, place)

    def _overlay(self, folder: Path, below: list[Path]) -> bool:
        layer = self._stage / str(next(self._numbers))
        upper, work = layer / "upper", layer / "work"
        work.mkdir(parents=True)
        _mirror(folder, upper)
        try:
            # It fails where an overlay would for the mounts below, and before anything is copied.
            _mount(folder, work, flags=_BIND)
            _call("umount2", bytes(work), 0)
            for path in self._adopted:
                if folder in path.parents and not any(map(path.is_relative_to, below)):
                    with contextlib.suppress(FileNotFoundError):
                        copy = _mirror if path.is_dir() else self._copy
                        copy(path, upper / path.relative_to(folder))
            (layer / "lower").symlink_to(folder)
            self._mount_overlay(layer, self._place(folder))
        except OSError:
            return False
        if os.statvfs(folder).f_flag & os.ST_RDONLY:
            _make_read_only(self._place(folder))
        return True

    def _mount_overlay(self, layer: Path, place: Path) -> None:
        os.chdir(layer)  # so that no name needs escaping
        options = f"lowerdir=lower,upperdir=upper,workdir=work,{self._options}"
        _mount("overlay", place, "overlay", options=options)

    def _rebuild(self, folder: Path, below: list[Path]) -> None:
        if folder in self._mounts:
            _mount("tmpfs", self._place(folder), "tmpfs")
        _mirror(folder, self._place(folder))
        on_the_way = {folder / mount.relative_to(folder).parts[0] for mount in below}
        for path in on_the_way.union(_entries(folder)):
            place = self._place(path)
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if path.is_symlink():
                    place.symlink_to(os.readlink(path))
                elif path.is_dir():
                    _mirror(path, place)
                elif path.is_file() and not self._copy(path, place):
                    place.touch()
                    _bind_read_only(path, place)
            if place.is_dir() and not place.is_symlink():
                self._show(path)

    def _copy(self, file: Path, place: Path) -> bool:
        """Copies a file that the program could change, if there is room for it."""
        size = file.stat().st_size
        if size > self._room or not os.access(file, os.R_OK | os.W_OK):
            return False
        self._room -= size
        shutil.copyfile(file, place)
        _copy_rights(file, place)
        return True

    def _name_the_host(self) -> None:
        """torchrun's workers find each other by the host's name, whose address is not here."""
        hosts, stand_in = Path("/etc/hosts").resolve(), self._stage / "hosts"
        if hosts.exists():
            stand_in.write_bytes(
                f"127.0.0.1 {socket.gethostname()}\n".encode() + hosts.read_bytes()
            )
            _mount(stand_in, self._place(hosts), flags=_BIND)


def _owned_by_others(starts: list[Path]) -> list[Path]:
    """What the user may write to but does not own, and others' folders that lead to the user's.

    An ordinary user's overlay cannot take over a file or folder of another owner or group, and
    that is the first step of any write to it or below it. So the view starts with its own version
    of these. They are searched breadth first, and each is listed after its parents.
    """

    def is_foreign(path: Path) -> bool:
        status = path.lstat()
        return (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())

    found: dict[Path, None] = {}
    queue, seen = list(starts), {*starts, _PROC, _SYS, _DEV, Path("/usr")}
    for path in itertools.islice(queue, _SEARCHED_ENTRIES):
        with contextlib.suppress(OSError):
            is_folder = path.is_dir()
            if path.is_symlink() or not (is_folder or path.is_file()):
                continue
            if os.access(path, os.W_OK):
                way = path.parents if path in starts else [path.parent]
                if is_foreign(path) or any(map(is_foreign, way)):
                    found |= dict.fromkeys([*reversed(path.parents), *[path] * is_foreign(path)])
            if is_folder:
                entries = itertools.islice(_entries(path), _ENTRIES_OF_A_FOLDER)
                queue += (entry for entry in entries if entry not in seen)
    return list(found)


def _likely_places(command: list[str]) -> list[Path]:
    """The working folder, the paths that the arguments and the environment name, and the mounts."""
    named = (word.rpartition("=")[2] for word in [*command, *os.environ.values()] if "/" in word)
    places = [Path.cwd()]
    for path in map(Path, map(os.path.realpath, named)):
        places.append(next(filter(os.path.exists, [path, *path.parents])))
    places += _mount_points()
    kernels = (_PROC, _SYS, _DEV)
    return [
        place
        for place in dict.fromkeys(places)
        if place.is_relative_to(_SHM) or not any(map(place.is_relative_to, kernels))
    ]


def _entries(folder: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from (Path(entry.path) for entry in entries)


def _mirror(folder: Path, place: Path) -> None:
    place.mkdir(exist_ok=True)
    _copy_rights(folder, place)


def _copy_rights(path: Path, place: Path) -> None:
    """The user owns the copy, so its owner gets the rights that the user has to the original."""
    status = path.stat()
    rights = sum(right for right in (os.R_OK, os.W_OK, os.X_OK) if os.access(path, right))
    os.chmod(place, status.st_mode & 0o7077 | rights << 6)
    os.utime(place, ns=(status.st_atime_ns, status.st_mtime_ns))


def _mount_points() -> list[Path]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    escaped = (line.split(b" ")[4] for line in lines)
    names = (re.sub(rb"\\(\d{3})", lambda found: bytes([int(found[1], 8)]), n) for n in escaped)
    return sorted({Path(os.fsdecode(name)) for name in names})


def _call(function: str, *args: Any) -> None:
    words = (ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args)
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*words):
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")


def _mount(source: Any, place: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    try:
        _call("mount", os.fsencode(source), bytes(place), kind.encode(), flags, options.encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(source)) from None


def _bind_read_only(path: Path, place: Path) -> None:
    _mount(path, place, flags=_BIND | _RECURSIVE)
    _make_read_only(place)


def _make_read_only(place: Path) -> None:
    change = struct.pack("4Q", _READ_ONLY, 0, 0, 0)
    _call("syscall", _MOUNT_SETATTR, _AT_FDCWD, bytes(place), _AT_RECURSIVE, change, len(change))


def die_with_parent() -> None:
    """SIGKILL cannot be passed on, and must not leave the program running."""
    _call("prctl", _PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _unshare(stage: Path, command: list[str]) -> OverlayView:
    """Gives this process namespaces of its own. Its next child is their first process."""
    spaces = _NEW_MOUNTS | _NEW_IPC | _NEW_PIDS | _NEW_NETWORK
    try:
        _call("unshare", spaces)
        adopted, options = [], "redirect_dir=on"
    except PermissionError:
        # Owners can be told apart only out here.
        adopted, options = _owned_by_others(_likely_places(command)), "userxattr"
        user, group = os.geteuid(), os.getegid()
        _call("unshare", spaces | _NEW_USER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("none", _ROOT, flags=_RECURSIVE | _PRIVATE)
    with socket.socket() as handle:
        request = struct.pack("16sH22x", b"lo", _UP)
        _call("ioctl", handle.fileno(), _SET_INTERFACE_FLAGS, ctypes.create_string_buffer(request))
    return OverlayView(stage, adopted, options)


def _wait(child: int) -> int:
    """Gives its exit status as a shell would, and reaps any orphans meanwhile."""
    while (ended := os.wait())[0] != child:
        pass
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status


def main() -> int:
    """It is three processes: this one, the first of the namespaces, and the command."""
    folder, command = Path(sys.argv[1]), sys.argv[2:]
    with (folder / REFUSAL).open("w") as refusal:
        try:
            die_with_parent()
            (stage := folder / "stage").mkdir(exist_ok=True)
            view = _unshare(stage, command)
            if first := os.fork():
                # When that one ends, the kernel ends all the others.
                for name in STOP_SIGNALS:
                    signal.signal(getattr(signal, name), lambda *_: os.kill(first, signal.SIGKILL))
                return _wait(first)
            die_with_parent()
            os.setsid()  # the user's terminal is not this run's
            view.enter(folder)
        except OSError as error:
            refusal.write(str(error))
            return 2
    return _wait(os.posix_spawn(command[0], command, os.environ))


if __name__ == "__main__":
    sys.exit(main())
