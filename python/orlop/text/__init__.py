"""Text in and out: tokenizers, chat templates, tool calls, grammars and streamed replies."""

from orlop.text.chat import ChatTemplate
from orlop.text.reply import ReplyDecoder
from orlop.text.tokenizer import Tokenizer
from orlop.text.turn import Reasoning, Turn, prepare_turn

__all__ = ["ChatTemplate", "Reasoning", "ReplyDecoder", "Tokenizer", "Turn", "prepare_turn"]
