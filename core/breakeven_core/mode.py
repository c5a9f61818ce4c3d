"""The mode that a model's engines should have, and its status. Pure.

The decision only recommends. A fixed mode, a pause and the rules for restarts come after it.
"""

from dataclasses import replace
from datetime import datetime

from breakeven_core.decision import Balance, Decision, Evidence, decide, window_seconds
from breakeven_core.resources import CachingSpec, CachingStatus
from breakeven_core.restart import Course, Replicas, steer


class Mode:
    def __init__(
        self, spec: CachingSpec, stored: CachingStatus | None, now: float, date: datetime
    ) -> None:
        self._decision = Decision(on=True, since=now)
        self.status = stored or CachingStatus(
            enabled=spec.mode != "Never",
            recommended=True,
            reason=self._decision.reason,
            message=self._decision.message,
            last_transition_time=date,
        )
        if stored:
            held = (date - stored.last_transition_time).total_seconds()
            self._decision = Decision(stored.recommended, now - max(held, 0))

    def settle(
        self,
        evidence: Evidence,
        spec: CachingSpec,
        replicas: Replicas | None,
        now: float,
        date: datetime,
        *,
        paused: bool,
    ) -> None:
        status, previous, fixed = self.status, self._decision, spec.mode != "Auto"
        # A restart that is held back has not been paid for, so it must go on being worth it.
        follows_engines = replicas is not None and not fixed
        if follows_engines:
            previous = replace(previous, on=status.enabled)
        decision = decide(evidence, previous, now, spec)
        wanted = status.enabled if paused else spec.mode == "Always" if fixed else decision.on
        course = Course(wanted, None)
        if replicas:
            course = steer(status, wanted, replicas, date, fixed=fixed, paused=paused)

        update = _explanation(course, decision, "Paused" if paused else spec.mode)
        self._decision = previous if follows_engines and course.enabled != decision.on else decision
        if course.enabled != status.enabled:
            update["last_transition_time"] = date
            self._decision = replace(self._decision, since=now)
        update |= {"enabled": course.enabled, "recommended": decision.on, "restart": course.restart}
        self.status = status.model_copy(update=update | _figures(evidence, spec))


def on_off(enabled: bool) -> str:
    return "on" if enabled else "off"


def _explanation(course: Course, decision: Decision, cause: str) -> dict[str, object]:
    stays = f"caching stays {on_off(course.enabled)}"
    advice = f"Auto would have it {on_off(decision.on)}: {decision.message}"
    if course.hindrance:
        return {
            "reason": course.hindrance[0],
            "message": f"{stays}: {course.hindrance[1]}; {advice}",
        }
    if course.enabled != decision.on:
        return {"reason": cause, "message": f"{stays}; {advice}"}
    return {"reason": decision.reason, "message": decision.message}


def _figures(evidence: Evidence, spec: CachingSpec) -> dict[str, float | None]:
    """Those of an idle model are left as they were, so that its status is not written again."""
    if evidence.quiet_seconds > window_seconds(spec):
        return {}
    tax = evidence.taxes.of(spec.objective) if evidence.taxes else 0
    balance = Balance(evidence.window, spec.objective, tax)
    figures = {"hit_rate": balance.hit_rate}
    if evidence.taxes:
        figures |= {"tax": tax, "break_even_hit_rate": balance.break_even_hit_rate}
    unknown = dict.fromkeys(("tax", "break_even_hit_rate"))
    return unknown | {name: float(f"{value:.3g}") for name, value in figures.items()}
