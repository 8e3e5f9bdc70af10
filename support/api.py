"""A client for OpenAI-compatible chat APIs: concurrent, with retries, and with a journal so that no reply is lost."""

import json
import os
import re
import threading
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple
from urllib.error import HTTPError

from tqdm import tqdm

from support.chat import Message, split_reasoning
from support.errors import UserError
from support.files import digest
from support.markup import printable

TRIES, FIRST_WAIT, LONGEST_WAIT, TIMEOUT = 7, 1.0, 120, 300  # the last three in seconds
PASSING_FAULTS = (408, 409, 425, 429)  # and any of 500 and above
OF_ONE_REQUEST = (400, 413, 422)


class Reply(NamedTuple):
    text: str
    reasoning: str = ""
    stopped: bool = True  # by itself, and not at the limit on tokens
    refusal: str = ""  # the server's reason, if it refused this one request


def is_url(name: str | None) -> bool:
    return name is not None and name.startswith(("http://", "https://"))


def parse_reply(body: bytes) -> Reply:
    choice = json.loads(body)["choices"][0]
    message = choice["message"]
    text = str(message.get("content") or "").encode(errors="ignore").decode()
    reasoning, text = split_reasoning(text, opened="</think>" in text)
    reasoning = message.get("reasoning_content") or message.get("reasoning") or reasoning
    return Reply(text, str(reasoning), choice.get("finish_reason") in ("stop", None))


class Client:
    """`options` go into each request. One that the server refuses by name is left out from then on."""

    def __init__(self, url: str, model: str | None, key_variable: str, options: dict[str, Any], journal: Path) -> None:
        self.address = url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self.model, self.options, self.journal = model or "", dict(options), journal
        self.job = digest([self.address, model, options])
        self.key_variable, self.key = key_variable, os.environ.get(key_variable, "").strip()
        if not re.fullmatch(r"[!-~]*", self.key):  # the HTTP library's own error would show it
            raise UserError(f"{key_variable} holds a space, a line break or a character that is not ASCII.")
        self.lock, self.ending = threading.Lock(), threading.Event()
        self.has_answered = False
        self.replies: dict[str, Reply] = {}
        for line in journal.read_bytes().splitlines() if journal.exists() else []:
            with suppress(ValueError):  # a kill may have cut a line short
                name, *reply = json.loads(line)
                self.replies[name] = Reply(*reply)
        if self.replies:
            print(f"{len(self.replies):,} replies are kept from before, in {journal}")

    def without_key(self, text: str) -> str:
        """A server may repeat it."""
        return text.replace(self.key, self.key_variable) if self.key else text

    def post(self, messages: list[Message]) -> Reply:
        body = json.dumps({"model": self.model, "messages": messages, **self.options}).encode()
        request = urllib.request.Request(self.address, body, {"Content-Type": "application/json"})
        if self.key:
            request.add_unredirected_header("Authorization", f"Bearer {self.key}")
        with urllib.request.urlopen(request, timeout=TIMEOUT) as response:
            reply = parse_reply(response.read())
        return reply._replace(text=self.without_key(reply.text), reasoning=self.without_key(reply.reasoning))

    def drop_refused_option(self, reason: str) -> bool:
        if not (name := next((name for name in self.options if name in reason), None)):
            return False
        print(f"asking without {name}, as the server says: {reason}")
        value = self.options.pop(name)
        if name == "max_tokens" and "max_completion_tokens" in reason:
            self.options["max_completion_tokens"] = value
        return True

    def ask_one(self, messages: list[Message]) -> Reply:
        failures = 0
        while True:
            wait, tries = FIRST_WAIT * 2**failures, TRIES
            try:
                return self.post(messages)
            except HTTPError as error:
                said = self.without_key(error.read(10_000).decode(errors="replace"))
                reason = printable(f"{error.code} {' '.join(said.split())[:400]}")
                if error.code in OF_ONE_REQUEST and self.has_answered:
                    return Reply("", refusal=reason)
                if error.code in OF_ONE_REQUEST and self.drop_refused_option(reason):
                    continue
                if error.code < 500 and error.code not in PASSING_FAULTS:
                    tries = 1
                with suppress(ValueError):  # it may be a date
                    wait = float(error.headers.get("Retry-After", wait))
            except (OSError, HTTPException, ValueError, LookupError, TypeError, AttributeError) as error:
                reason = printable(self.without_key(f"{type(error).__name__}: {error}"))
                tries = TRIES if self.has_answered else 3  # a mistyped address should not take a minute
            failures += 1
            if failures >= tries or self.ending.wait(min(wait, LONGEST_WAIT)):
                raise UserError(f"no answer from {self.address} (model {self.model!r}): {reason}")

    def ask_and_record(self, name: str, messages: list[Message]) -> None:
        if self.ending.is_set():
            return
        reply = self.ask_one(messages)
        with self.lock:
            self.replies[name] = reply
            self.has_answered = True
            if not reply.refusal:
                self.journal.parent.mkdir(parents=True, exist_ok=True)
                with open(self.journal, "a", encoding="utf-8") as file:
                    file.write("\n" + json.dumps([name, *reply]))

    def ask(self, chats: Sequence[list[Message]], concurrency: int) -> list[Reply]:
        names = [digest([self.job, messages]) for messages in chats]
        missing = [pair for pair in dict(zip(names, chats, strict=True)).items() if pair[0] not in self.replies]
        if missing and not self.has_answered:  # alone, to find out which options the server takes
            self.ask_and_record(*missing.pop(0))
        with ThreadPoolExecutor(concurrency) as pool:
            try:
                for future in tqdm(
                    [pool.submit(self.ask_and_record, *pair) for pair in missing], "asking", disable=None
                ):
                    future.result()
            except BaseException:
                self.ending.set()  # the requests under way are still awaited, and recorded
                raise
        return [self.replies[name] for name in names]

    def forget(self) -> None:
        """Once the replies are safe in the command's output."""
        self.journal.unlink(missing_ok=True)
