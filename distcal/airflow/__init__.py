"""Operators for Airflow 3. They need the `airflow` extra, and nothing else imports them."""

from distcal.airflow.operators import CalibrateOperator, VerifyOperator, WeightsOperator

__all__ = ["CalibrateOperator", "VerifyOperator", "WeightsOperator"]
