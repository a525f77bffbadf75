"""Finds a batch whose creation was never confirmed, or makes sure that there is none."""

import time
from contextlib import suppress
from typing import Literal

from evalmill.batch.api import TRANSFER_SECONDS, BatchApi, BatchNotFound, BatchStatus
from evalmill.batch.state import BatchState
from evalmill.batch.submissions import Submission

SHOWS_WITHIN_S = 10.0
"""How long a batch that the provider has received may take to appear in its list."""
_TAKEN_IN_PER_S = 2_000_000


async def find(state: BatchState, api: BatchApi, submission: Submission) -> str | Literal[False] | None:
    """The batch's id; False if there is no such batch; None if the run ended before that was known."""
    cut_off_by = min(time.time(), submission.sent_at + TRANSFER_SECONDS)
    sure_at = cut_off_by + SHOWS_WITHIN_S + submission.size / _TAKEN_IN_PER_S
    others: set[str] = set()
    async for _ in state.polls():
        is_sure = time.time() > sure_at
        for status in await api.since(submission):
            if status.id in others or status.id in state.ids:
                continue
            is_ours = await _is_ours(api, submission, status)
            if is_ours:
                return status.id
            if is_ours is None:
                is_sure = False
            else:
                others.add(status.id)
        if is_sure:
            return False
    return None


async def _is_ours(api: BatchApi, submission: Submission, status: BatchStatus) -> bool | None:
    verdict = api.recognize(submission, status)
    if verdict is not None or not status.has_ended:
        return verdict

    async def by_first_result() -> bool:
        with suppress(BatchNotFound):
            async with api.results(status.results[0]) as results:
                async for custom_id, _ in results:
                    return custom_id.startswith(submission.token)
        return False

    return await api.with_retries(by_first_result)
