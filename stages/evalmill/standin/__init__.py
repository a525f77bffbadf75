"""A stand-in for a model provider, on loopback, that keeps its own count of what it was asked."""

from evalmill.standin.exchange import Request, Response
from evalmill.standin.server import StandIn

__all__ = ["Request", "Response", "StandIn"]
