"""A stand-in's script that takes as long over each prompt as its first word says."""

from evalmill.standin import Request, Response


def as_prompted(request: Request) -> Response:
    return Response(delay=float(request.prompt.split()[0]))
