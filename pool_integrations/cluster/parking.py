"""Connections that a unit of work keeps while no logical connection has them: after a write, or for a pin."""

import sys
import time

from .. import process
from ..pool.member import IDLE, Member
from ..pool.sites import call_site
from .route_pool import RoutePool, pool_of
from .session import Session
from .units import Unit, Visit


def park(member: Member, unit: Unit, visit: Visit) -> None:
    pool, state = pool_of(member), member.session
    if not pool.check_in(member):
        return
    member.kind, member.idle_since = "pin" if state.pinned else "write", time.monotonic()
    if not isinstance(member.site, str):
        member.site = call_site(sys._getframe(1))
    # A thread or an app context may never end, and a stock pool promises it nothing once it has checked in.
    state.yields_from = visit if unit.is_command else None
    visit.parked.append(member)
    if unit.ended or not (state.pinned or unit.keeps_writes):  # It ended meanwhile, in another thread.
        visit.give_back(pinned_too=unit.ended)
    elif unit.is_command and pool.slots.has_waiters:
        pool.starving()


def unpark(visit: Visit, pool: RoutePool) -> Member | None:
    process.notice_fork()
    for member in visit.parked[::-1]:
        if pool_of(member).route is not pool.route or not visit.unpark(member):
            continue
        is_fit = False
        try:
            is_fit = member.connected and _is_fit(member, pool)
        finally:
            member.session.yields_from = None
            if not is_fit:
                pool_of(member).take_back(member)
        if is_fit:
            return member
    return None


def _is_fit(member: Member, pool: RoutePool) -> bool:
    state: Session = member.session
    now = time.monotonic()
    if state.pinned:
        # A dead pin must show as an error, unless a command has long stopped using it.
        if state.yields_from is None or now - member.idle_since < pool.slots.limits.leak_after:
            return True
    elif member.pool is not pool or member.generation != pool.slots.generation or now >= member.expires_at:
        return False
    return member.pgconn.transaction_status == IDLE and pool.is_alive(member, now, now + pool.silence_limit)
