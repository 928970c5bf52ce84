"""Makes each Celery task a unit of work."""

import sys
from typing import Any

from ..context.unit import Scope, Task, scope

_OUTER = "_pool_integrations_outer"


def follow_celery() -> None:
    """A worker has imported Celery before it builds the app; other processes need not pay for that."""
    if "celery" in sys.modules:
        from celery import signals

        signals.task_prerun.connect(_begin, dispatch_uid=__name__)
        signals.task_postrun.connect(_end, dispatch_uid=__name__)


def _begin(task: Any, **_: Any) -> None:
    outer = scope.get()
    if not task.request.is_eager and isinstance(outer.unit, Task):  # A soft time limit struck in the last one's end.
        outer.unit.end()
        outer = Scope()
    setattr(task.request, _OUTER, outer)
    if task.request.is_eager:
        # Its writes are its caller's writes, and it reads from the writer as it would on a worker.
        scope.set(Scope(outer.unit, "writer"))
    else:
        scope.set(Scope(Task()))


def _end(task: Any, **_: Any) -> None:
    if (outer := getattr(task.request, _OUTER, None)) is not None:
        unit = scope.get().unit
        if unit is not None and unit is not outer.unit:
            unit.end()
        scope.set(outer)
