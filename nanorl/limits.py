"""A limit must not be a way to win.

An episode that is cut off misses the rest of its rewards. If those are negative, it beats an episode that was played
out and lost, and the policy learns never to finish. We cannot know what it missed, so we assume the worst that the
other episodes of the batch have met.
"""

import math
from collections.abc import Sequence

from nanorl.rollouts import Episode


def charge_cut_off(episodes: Sequence[Episode]) -> None:
    """Lower the rewards of the episodes that a limit has cut off."""
    scored = [e for e in episodes if e.reward is None or not math.isnan(e.reward)]
    if any(e.reward is not None for e in scored):
        _charge_missed_turns(scored)
        _rank_last(scored)


def _charge_missed_turns(episodes: list[Episode]) -> None:
    most_turns = max(len(e.turn_rewards) for e in episodes)
    worst_turn = min((reward for e in episodes for reward in e.turn_rewards.values()), default=0.0)
    worst_ending = min((_last_reward(e) for e in episodes if e.finished), default=0.0)
    for episode in episodes:
        if not _played_every_turn(episode) and worst_turn < 0:  # fewer turns must not mean fewer charges
            episode.reward = _score(episode) + (most_turns - len(episode.turn_rewards)) * worst_turn
        elif episode.truncated and worst_ending < min(_last_reward(episode), 0):  # nor may stalling avoid a loss
            episode.reward = _score(episode) - _last_reward(episode) + worst_ending


def _rank_last(episodes: list[Episode]) -> None:
    """All that were cut off go down by the same amount, so they can still be compared with each other."""
    played_out = [_score(e) for e in episodes if _played_every_turn(e)]
    cut_off = [e for e in episodes if not _played_every_turn(e)]
    if not played_out or not cut_off:
        return
    worst, best_cut_off = min(played_out), max(map(_score, cut_off))
    if best_cut_off < worst:
        return
    # If all the others have one negative score, they may all have won. A tie with them is then not low enough.
    ceiling = 2 * worst if worst == max(played_out) < 0 else worst
    for episode in cut_off:
        episode.reward = ceiling - (best_cut_off - _score(episode))


def _played_every_turn(episode: Episode) -> bool:
    """A limit on turns is a rule of the game: to last that long may even be the goal."""
    return episode.finished or (episode.truncated and bool(episode.turn_rewards))


def _last_reward(episode: Episode) -> float:
    return episode.turn_rewards.get(len(episode.completion) - 1, 0.0)


def _score(episode: Episode) -> float:
    return episode.reward or 0.0
