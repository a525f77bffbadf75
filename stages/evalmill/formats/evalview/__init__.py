"""EvalView's case files and its .evalview/config.yaml."""

from evalmill.formats.evalview.case import CASE_KEYS, is_case, is_skill_test, to_task
from evalmill.formats.evalview.config import hidden_cases
from evalmill.formats.evalview.model_case import for_model

__all__ = ["CASE_KEYS", "for_model", "hidden_cases", "is_case", "is_skill_test", "to_task"]
