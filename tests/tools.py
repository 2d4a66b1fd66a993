"""Tools for the tests, which give them to --tools as this file's path."""

import asyncio
import threading

release = threading.Event()


def repeat(text: str, times: int = 2) -> str:
    """Say something again.

    Args:
        text: what to say
    """
    return text * times


async def shout(text):
    await asyncio.sleep(0)
    return text.upper()


def stall(text):
    release.wait(60)
    return "late"
