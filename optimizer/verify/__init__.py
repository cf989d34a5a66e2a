"""Establishing that two models compute the same."""

from optimizer.verify.settings import VerifySettings
from optimizer.verify.verdict import Verification
from optimizer.verify.verifier import Verifier

__all__ = ["Verification", "Verifier", "VerifySettings"]
