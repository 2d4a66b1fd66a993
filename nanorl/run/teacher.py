"""--teacher: opening it, and checking that it can read what the student writes."""

from nanorl.pretrained import Chat, Pretrained, hub, open_model
from nanorl.support.console import UserError


def check_same_ending(teacher: Chat, student: Chat) -> None:
    """Otherwise the student learns to write the teacher's EOS token, which does not end its own completions."""
    if not set(teacher.stop_ids[:1]) <= set(student.stop_ids):
        raise UserError(
            f"the teacher ends its answers with {teacher.decode(teacher.stop_ids[:1], special=True)!r}, at which the "
            f"student does not stop. Add its id, {teacher.stop_ids[0]}, to eos_token_id in the student's config.json."
        )


def check_before_download(name: str, student_name: str) -> None:
    """If the student is on the hub, its weights need not be fetched to see a mismatch."""
    without_weights = hub.tokenizer_ahead(student_name)
    if without_weights:
        open_teacher(name, Chat.read(without_weights))


def open_teacher(name: str, student: Chat) -> Pretrained:
    """It may have any size and architecture. But it is given the student's token ids, so they must mean the same."""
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
