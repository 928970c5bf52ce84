"""One statement on its way to a server."""

import dataclasses
from typing import Any

from ..config import Limits
from .cursor import LogicalCursor
from .statements import Statement
from .units import Scope, Unit, Visit

READ_ONLY_REFUSAL = "25006"


@dataclasses.dataclass(slots=True)
class Call:
    cursor: LogicalCursor
    query: Any
    params: Any
    options: dict[str, Any]
    is_many: bool
    statement: Statement
    unit: Unit
    scope: Scope
    visit: Visit
    began: float
    """All of a statement's waits share one timeout, counted from here."""

    def deadline(self, limits: Limits) -> float:
        return self.began + self.unit.patience(limits)

    def turned_out_to_write(self) -> None:
        """The server refused this read as read-only, so something in it writes after all."""
        self.statement = dataclasses.replace(self.statement, is_read=False, writes=True)
