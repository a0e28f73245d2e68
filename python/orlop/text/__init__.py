"""Text in and out: tokenizers, chat templates and the streaming of replies."""

from orlop.text.chat import ChatTemplate
from orlop.text.reply import ReplyDecoder
from orlop.text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "ReplyDecoder", "Tokenizer"]
