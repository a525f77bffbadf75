import sys

import click

from evalmill._util.terminal import say
from evalmill.errors import UsageError


@click.command("connect")
@click.argument("url", required=False)
@click.option("--endpoint", metavar="URL", help="The same as URL.")
@click.option(
    "--port",
    "ports",
    multiple=True,
    type=click.IntRange(1, 65535),
    metavar="N",
    help="Look at this local port instead of the usual ones.",
)
@click.option(
    "--header",
    "headers",
    multiple=True,
    metavar="NAME:VALUE",
    help="Sent to URL. ${NAME} is read from the environment.",
)
@click.option(
    "--config", metavar="FILE", help="The file to write. Default: the project's config, or a new eval.yaml."
)
@click.option("--yes", "-y", is_flag=True, help="Send a test message to a local port without asking.")
def command(
    url: str | None,
    endpoint: str | None,
    ports: tuple[int, ...],
    headers: tuple[str, ...],
    config: str | None,
    yes: bool,
) -> int:
    """Recognise an agent's framework, and write the config that reaches it.

    A URL may be sent one test message. With no URL, the usual local ports are looked at with GETs, and you are
    asked before anything is posted.
    """
    import anyio

    from evalmill.http_agents.connect import connect

    if sum(map(bool, (url, endpoint, ports))) > 1:
        raise UsageError("Give one URL, or else --port.")
    return (
        0 if anyio.run(connect, url or endpoint, ports, headers, config, lambda at: yes or _allows(at)) else 3
    )


def _allows(address: str) -> bool:
    say(
        f"Something listens at {address}. Post to it, to learn what it is? An agent would act on a test message. [y/N]"
    )
    return sys.stdin.readline().strip().lower() in ("y", "yes")
