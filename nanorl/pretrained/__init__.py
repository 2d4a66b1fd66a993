"""Models in the Hugging Face layout: finding them, reading them, and writing them back."""

from nanorl.pretrained.chat import Chat
from nanorl.pretrained.folder import Pretrained
from nanorl.pretrained.opening import open_model

__all__ = ["Chat", "Pretrained", "open_model"]
