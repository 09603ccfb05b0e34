"""Under ACCCHECK=dump: the values of each graph's first call, for `acccheck compare`."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from pathlib import Path

from ..base.log import logger, printable
from ..graph_check.checker import GraphChecker
from ..graphs.stage import REBUILT
from ..session.state import Session, environment
from .observer import Observer
from .recording import Recording
from .store import FULL, Allowance, Store


class Dumper(Observer):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        # The other half is for the folders of the kernels, some of which come later.
        self._allowance = Allowance(session.settings.max_disk // 2, session.folder.reserve)
        self._met: weakref.WeakSet[GraphChecker] = weakref.WeakSet()
        self._places: weakref.WeakKeyDictionary[Recording, tuple[int, Path]]
        self._places, self._count = weakref.WeakKeyDictionary(), 0

    def begin(self, checker: GraphChecker) -> Recording | None:
        session = self._session
        if session.settings.mode != "dump" or checker in self._met:
            return None
        with session.writing():
            self._met.add(checker)
            folder = session.folder.subfolder(f"values_{checker.name}")
            store = Store(folder, self._allowance)
            recording = Recording(checker, functools.partial(self.build, checker), store, REBUILT)
            self._count += 1
            self._places[recording] = self._count, folder
            return recording
        return None

    def ended(self, recording: Recording) -> None:
        number, folder = self._places[recording]
        catalogue = dataclasses.replace(recording.catalogue(number), environment=environment())
        with self._session.folder.writing():
            catalogue.save(folder)
            logger.info(printable(f"graph={catalogue.graph} dumped to {folder}"))
        reasons = [stage.missing for stage in catalogue.stages]
        reasons += (v.missing for s in catalogue.stages for v in s.values if v.missing == FULL)
        for reason in dict.fromkeys(filter(None, reasons)):
            self._session.note(catalogue.graph, f"is dumped only in part: {reason}")
