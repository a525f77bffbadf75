"""EvalView's case files and its .evalview/config.yaml."""

from evalmill.formats.evalview.config import config_options, find_config

__all__ = ["config_options", "find_config"]
