"""--teacher: opening it, and checking that it can read what the student writes."""

from nanorl.pretrained import Chat, Pretrained, hub, open_model
from nanorl.support.console import UserError, warn


def open_teacher(name: str, student: Chat) -> Pretrained:
    """It may have any size and architecture. But it is given the student's token ids, so they must mean the same."""
    teacher = _with_same_vocabulary(name, student)
    if not set(teacher.tokenizer.stop_ids[:1]) <= set(student.stop_ids):
        warn("the teacher ends its answers with another token than the student does, so the student may never stop.")
    return teacher


def check_before_download(name: str, student_name: str) -> None:
    """If the student is on the hub, its weights need not be fetched to see a mismatch."""
    without_weights = hub.tokenizer_ahead(student_name)
    if without_weights:
        _with_same_vocabulary(name, Chat.read(without_weights))


def _with_same_vocabulary(name: str, student: Chat) -> Pretrained:
    try:
        without_weights = hub.tokenizer_ahead(name)
        if without_weights:
            _check_vocabulary(Chat.read(without_weights), student)
        teacher = open_model(name)
        _check_vocabulary(teacher.tokenizer, student)
    except UserError as error:
        raise UserError(f"--teacher {name}: {str(error).replace('--model', '--teacher')}") from None
    return teacher


def _check_vocabulary(teacher: Chat, student: Chat) -> None:
    theirs, ours = teacher.vocabulary(), student.vocabulary()
    token = min((token for token in ours if theirs.get(token) != ours[token]), default=None)
    if token is not None:  # the teacher may have further tokens
        raise UserError(
            f"its vocabulary differs from the student's. They have {len(theirs):,} and {len(ours):,} tokens, and "
            f"{token!r} has the ids {theirs.get(token)} and {ours.get(token)}. "
            "The teacher grades the student's own tokens, so choose one with the same tokenizer."
        )
