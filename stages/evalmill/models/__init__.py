"""One way to call a model: transports, quota, retries, prices and the budget."""

from evalmill.models.model import Model
from evalmill.models.providers import qualify
from evalmill.models.registry import Models

__all__ = ["Model", "Models", "qualify"]
