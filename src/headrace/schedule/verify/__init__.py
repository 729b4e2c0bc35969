"""The plan verifier: a static proof that a plan has no data race, lost gradient or deadlock."""

from headrace.schedule.verify.happens_before import UnsafePlan
from headrace.schedule.verify.verifier import NeedlessWait, verify

__all__ = ["NeedlessWait", "UnsafePlan", "verify"]
