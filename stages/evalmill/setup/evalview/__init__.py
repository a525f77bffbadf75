"""EvalView's case files and its .evalview/config.yaml."""

from evalmill.setup.evalview.config import config_options, find_config

__all__ = ["config_options", "find_config"]
