"""Model calls made through OpenAI's and Anthropic's batch APIs."""

from evalmill.models.batch.desk import Batches
from evalmill.models.batch.gate import Gate
from evalmill.models.batch.offers import check_offered, probe

__all__ = ["Batches", "Gate", "check_offered", "probe"]
