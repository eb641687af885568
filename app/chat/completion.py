"""A reply as OpenAI's chat-completion object."""

import math
import time
from typing import Any

from app.chat.reply import Reply
from app.database import new_id
from app.engine.events import Candidate

_VERY_UNLIKELY = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def chat_completion(reply: Reply, *, with_logprobs: bool) -> dict[str, Any]:
    details, usage = reply.details, reply.details.usage
    message = {"role": "assistant", "content": reply.content}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    tokens = [
        _candidate(step.chosen) | {"top_logprobs": [_candidate(c) for c in step.top]}
        for step in reply.logprobs
    ]
    choice = {
        "index": 0,
        "message": message,
        "logprobs": {"content": tokens} if with_logprobs else None,
        "finish_reason": "length" if details.ending in ("token_limit", "context_full") else "stop",
    }
    return {
        "id": f"chatcmpl-{new_id()}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": details.voice.model_name,
        "choices": [choice],
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        },
    }


def _candidate(candidate: Candidate) -> dict[str, Any]:
    return {
        "id": candidate.id,
        "token": candidate.piece.decode(errors="replace"),
        "bytes": list(candidate.piece),
        "logprob": candidate.logprob if math.isfinite(candidate.logprob) else _VERY_UNLIKELY,
    }
