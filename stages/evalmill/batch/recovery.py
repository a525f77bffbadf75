"""Finds a batch whose creation was never confirmed, or makes sure that there is none."""

import time
from contextlib import suppress
from typing import Literal

from evalmill.batch.api import TRANSFER_SECONDS, Api, NotFound, Status
from evalmill.batch.ledger import Submission
from evalmill.batch.state import Office

SHOWS_WITHIN_S = 10.0
"""How long a batch that the provider has received may take to appear in its list."""
_TAKEN_IN_PER_S = 2_000_000


async def find(office: Office, api: Api, submission: Submission) -> str | Literal[False] | None:
    """Its id; False if there is no such batch; None if the run ended before that was known."""
    cut_off_by = min(time.time(), submission.sent_at + TRANSFER_SECONDS)
    sure_at = cut_off_by + SHOWS_WITHIN_S + submission.size / _TAKEN_IN_PER_S
    strangers: set[str] = set()
    async for _ in office.polls():
        is_sure = time.time() > sure_at
        for status in await api.since(submission):
            if status.id in strangers or status.id in office.ids:
                continue
            is_ours = await _is_ours(api, submission, status)
            if is_ours:
                return status.id
            if is_ours is None:
                is_sure = False
            else:
                strangers.add(status.id)
        if is_sure:
            return False
    return None


async def _is_ours(api: Api, submission: Submission, status: Status) -> bool | None:
    verdict = api.recognize(submission, status)
    if verdict is not None or not status.has_ended:
        return verdict

    async def by_first_result() -> bool:
        with suppress(NotFound):
            async with api.results(status.results[0]) as results:
                async for custom_id, _ in results:
                    return custom_id.startswith(submission.token)
        return False

    return await api.patiently(by_first_result)
