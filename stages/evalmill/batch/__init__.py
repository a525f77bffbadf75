"""Model calls made through OpenAI's and Anthropic's batch APIs."""

from evalmill.batch.admission import Gate
from evalmill.batch.client import Batches
from evalmill.batch.support import check_offered, probe

__all__ = ["Batches", "Gate", "check_offered", "probe"]
