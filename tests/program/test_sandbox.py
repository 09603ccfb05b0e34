"""The throw-away view, and the input that each run gets. Nothing here imports torch."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from acccheck.program import sandbox
from tests.program.systems import needs_sandbox

pytestmark = needs_sandbox
ORDINARY = {"user": 4242, "group": 4242, "extra_groups": []}
# The system's, since another user may not be able to reach the one that runs the tests.
PYTHON = shutil.which("python3", path=os.defpath) or sys.executable
as_root = pytest.mark.skipif(os.geteuid(), reason="only root can mount, or act as another user")


@pytest.fixture
def folder():
    """One that any user can reach, which pytest's are not."""
    path = Path(tempfile.mkdtemp())
    path.chmod(0o777)
    shutil.copy(sandbox.__file__, path)
    for name in ("shared", "work"):
        (path / name).mkdir()
        (path / name).chmod(0o777)
    yield path
    shutil.rmtree(path)


def command(folder, *words):
    return [PYTHON, "-I", "-S", str(folder / "sandbox.py"), str(folder / "shared"), *words]


def run(words, folder, **options):
    try:
        done = subprocess.run(words, cwd=folder / "work", capture_output=True, text=True, **options)
    except PermissionError:
        pytest.skip("another user cannot run this Python")
    assert done.returncode == 0, (done.stderr, (folder / "shared" / "refusal").read_text())
    return done.stdout


def files(folder):
    return {path: path.is_file() and path.read_text() for path in folder.rglob("*")}


@pytest.mark.parametrize("user", [{}, pytest.param(ORDINARY, marks=as_root)], ids=["own", "other"])
def test_a_command_sees_its_own_changes_and_leaves_none(folder, user):
    work, name = folder / "work", f"{folder.name}_new"
    (work / "a/b").mkdir(parents=True)
    (work / "old").mkdir()
    for path in (work / "log", work / "old/file"):
        path.write_text("first\n")
    for path in ("a/b", "old", "log"):
        (work / path).chmod(0o777)
    before = files(work)
    script = f"""set -e
    echo second >> log; rm -r old; mkdir old; echo out > ../shared/result
    for place in . a/b /tmp /dev/shm; do echo new > $place/{name}; cat $place/{name}; done
    cat log; ls old"""
    output = run(command(folder, "/bin/sh", "-c", script), folder, **user)
    assert output.split() == [*["new"] * 4, "first", "second"]
    assert files(work) == before and (folder / "shared/result").read_text() == "out\n"
    assert not any(Path(place, name).exists() for place in ("/tmp", "/dev/shm"))


@as_root
@pytest.mark.parametrize("user", ["", "setpriv --reuid 4242 --regid 4242 --clear-groups"])
def test_other_mounts_and_the_files_beside_them_are_kept_too(folder, user):
    inside = 'for file in log \'a mount/log\' bound; do echo 2 >> "$file"; cat "$file"; done'
    inside += "; touch fixed/new || echo refused"
    script = f"""set -e; umask 0
    mkdir 'a mount' fixed; mount -t tmpfs none 'a mount'; mount -t tmpfs -o ro none fixed
    for file in log 'a mount/log' source; do echo 1 > "$file"; done
    touch bound; mount --bind source bound
    {user} "$@"; cat log 'a mount/log' source"""
    words = ["unshare", "-m", "sh", "-c", script, "-", *command(folder, "/bin/sh", "-c", inside)]
    assert run(words, folder).split() == [*"121212", "refused", *"111"]


def test_there_is_only_a_loopback_of_its_own(folder):
    script = """if True:
        import socket, sys
        print(*(name for _, name in socket.if_nameindex() if name.startswith(("lo", "e", "w"))))
        own = socket.create_server(("127.0.0.1", 0))
        socket.create_connection((socket.gethostname(), own.getsockname()[1]))
        print(socket.socket().connect_ex(("127.0.0.1", int(sys.argv[1]))) != 0)
        print(socket.socket(socket.AF_UNIX).connect_ex("socket") != 0)
        print(len(open("/proc/net/route").readlines()[1:]))"""
    with socket.create_server(("127.0.0.1", 0)) as ours, socket.socket(socket.AF_UNIX) as local:
        local.bind(str(folder / "work/socket"))
        local.listen()
        words = command(folder, sys.executable, "-c", script, str(ours.getsockname()[1]))
        assert run(words, folder).split() == ["lo", "True", "True", "0"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_it(folder, number):
    script = "trap '' INT TERM; setsid sleep 300 & echo new > file; echo ready; sleep 300"
    words = command(folder, "/bin/sh", "-c", script)
    with subprocess.Popen(words, cwd=folder / "work", stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        time.sleep(0.1)
        process.send_signal(number)
        process.communicate(timeout=100)  # which ends when no process has the pipe open
    assert not files(folder / "work")


READS = """
import os, subprocess, sys
from acccheck.program.inputs import InheritedInputs
inputs = InheritedInputs()
for is_last, script in (False, "head -c 2"), (False, sys.argv[1]), (True, sys.argv[1]):
    with inputs.rewound(is_last=is_last):
        run = subprocess.Popen(["bash", "-c", script], close_fds=False)
    run.wait()
    print(flush=True)
"""


@pytest.mark.parametrize(
    ("line", "output"),
    [
        ("seq 100000 | READS 'wc -l'", "1 100000 100000"),
        ("yes | READS 'head -n 2'", "y y y y y"),
        ("seq 3 > file; { read first; READS cat; } < file", "2 2 3 2 3"),
        ("READS 'cat /dev/fd/5' 5< <(seq 2)", "1 2 1 2"),
        ("READS 'echo once >&5' 5>> log; cat log", "once"),
        ("mkfifo pipe; exec 7<> pipe; echo x >&7; READS 'head -n 1' < pipe", "x x x"),
    ],
)
def test_every_run_gets_the_same_input(folder, line, output):
    script = f'READS() {{ "$0" -c "$CODE" "$@"; }}; {line}'
    words, own = ["bash", "-c", script, sys.executable], {**os.environ, "CODE": READS}
    assert run(words, folder, env=own, stdin=subprocess.DEVNULL).split() == output.split()
