import os
import threading

from acccheck.base.locks import fork_safe_lock
from tests.forks import needs_fork


@needs_fork
def test_a_child_gets_the_locks_of_other_threads_and_keeps_its_own():
    theirs, mine = fork_safe_lock(), fork_safe_lock()
    holder = threading.Thread(target=theirs.acquire)
    holder.start()
    holder.join()
    with mine:
        if (child := os.fork()) == 0:
            os._exit(0 if theirs.acquire(blocking=False) and mine._is_owned() else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert not theirs.acquire(blocking=False)
