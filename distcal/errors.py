"""The exceptions and warnings that distcal raises on purpose."""


class DistcalError(Exception):
    """Base of distcal's own errors. The message is written for the user."""

    exit_status = 1


class InputError(DistcalError, ValueError):
    """Bad input or usage. Running again unchanged cannot help."""

    exit_status = 2


class ResourceError(DistcalError):
    """The cluster or the storage was lost. Running again may succeed."""

    exit_status = 5


class CertificateError(DistcalError):
    """A lower bound contradicts a measured cost, which can only be a bug in distcal."""


class CalibrationWarning(UserWarning):
    """A result stands with a caveat: a status other than `converged`, or a note on a fit."""
