"""The loop of `pymlxc chat`: messages, slash commands, and the answers as they come."""

import json
import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from threading import Event
from typing import Any

from pymlxc.api.models import Conversation
from pymlxc.cli.command import note
from pymlxc.cli.terminal import Entries, ctrl_c_sets, inert
from pymlxc.common.atomic import atomic_file
from pymlxc.model import Model

_HELP = '''\
/adapter on|off|both  answer with the adapter, without it, or both ways
/system TEXT          set the system message; with no TEXT, remove it
/retry                answer the last message again
/undo                 forget the last message and its answer
/clear                forget every message but the system's
/save FILE            write the conversation to a new JSONL file, as one training row
/exit                 leave, as Ctrl-D does
Ctrl-C stops an answer. Put a message of several lines between """ and """.'''
_PROMPTS = {"on": ">>> ", "off": "(base) >>> ", "both": "(both) >>> "}
_CUTS = {
    "length": "the answer was cut at --max-tokens",
    "context": "the answer was cut, as the model's context is full; /undo or /clear makes room",
    "cancelled": "stopped",
}


class Dialogue:
    """At a terminal, a mistake is told and the chat goes on. From a pipe, it ends the command."""

    def __init__(
        self, model: Model, chat: Conversation, entries: Entries, as_json: bool, progress: bool
    ) -> None:
        self.adapter = "on"
        self.replies: list[dict[str, Any]] = []
        self._model, self._chat, self._entries = model, chat, entries
        self._streams, self._progress = entries.typed or not as_json, progress

    def run(self) -> None:
        """Answer entries until they end."""
        typed = self._entries.typed
        if typed:
            note("Type a message, or /help for the commands. Ctrl-D leaves.")
        while True:
            try:
                text, quoted = self._entries.read(_PROMPTS[self.adapter])
                if text.startswith("/") and not quoted:
                    self._command(*text.split(maxsplit=1))
                elif text.strip():
                    self._ask(text)
            except EOFError:
                if typed:
                    note("")
                elif not self.replies:
                    note("pymlxc: warning: stdin held no message")
                return
            except KeyboardInterrupt:
                if not typed:
                    raise
                note("\nCtrl-D or /exit leaves.")
            except ValueError as error:
                if not typed:
                    raise
                note(f"error: {inert(str(error))}")

    def _command(self, name: str, argument: str = "") -> None:
        with_text = {"/adapter": self._switch, "/system": self._system, "/save": self._save}
        alone: dict[str, Callable[[], object]] = {
            "/help": lambda: note(_HELP),
            "/retry": self._retry,
            "/undo": self._chat.undo,
            "/clear": self._chat.messages.clear,
            "/exit": _leave,
        }
        if name in with_text:
            with_text[name](argument.strip())
        elif name not in alone:
            raise ValueError(f'there is no command {name}; see /help, or send """{name} ..."""')
        elif argument:
            raise ValueError(f"{name} takes nothing after it")
        else:
            alone[name]()
        if name in ("/system", "/undo", "/clear") and self._progress:
            system = "a" if self._chat.system else "no"
            note(
                f"The history has {len(self._chat.messages)} messages and {system} system message."
            )

    def _switch(self, mode: str) -> None:
        if self._model.internal().adapter is None:
            raise ValueError("the model has no adapter; start with --adapter DIR")
        if mode not in _PROMPTS:
            raise ValueError(f"/adapter takes on, off or both, got {mode!r}")
        self.adapter = mode

    def _system(self, text: str) -> None:
        self._chat.system = text

    def _save(self, name: str) -> None:
        path = Path(os.path.expanduser(name))
        if not name or os.path.lexists(path):
            raise ValueError("/save needs the name of a file that does not exist yet")
        if not self._chat.messages:
            raise ValueError("the conversation has no messages yet")
        variables = dict(self._chat.template)
        more = {"tools": variables.pop("tools", None), "chat_template_kwargs": variables}
        row = {"messages": self._chat.history()} | {key: v for key, v in more.items() if v}
        try:
            with atomic_file(path) as stream:
                stream.write(f"{json.dumps(row, ensure_ascii=False)}\n".encode())
        except OSError as error:
            raise ValueError(f"cannot write {path}: {error.strerror}") from error
        note(f"Wrote {path}.")

    def _retry(self) -> None:
        messages = self._chat.messages
        earlier = list(messages)
        try:
            self._ask(self._chat.undo())
        finally:
            if len(messages) < len(earlier):  # no new answer came
                messages[:] = earlier

    def _ask(self, text: str) -> None:
        if self.adapter != "on":
            with self._model.without_adapter():
                self._answer(text, "base", keep=self.adapter == "off")
        if self.adapter != "off":
            self._answer(text, "adapter" if self._model.internal().adapter else "base", keep=True)

    def _answer(self, text: str, who: str, keep: bool) -> None:
        cancel = Event()
        if self.adapter == "both":
            self._show(f"[{who}]\n")
        with ctrl_c_sets(cancel) if self._entries.typed else nullcontext():
            reply = self._chat.send(text, self._show, keep=keep, cancel=cancel)
        self._show("\n")
        self.replies.append({"message": text, "from": who, **asdict(reply)})
        if reply.finish_reason in _CUTS:
            note(f"({_CUTS[reply.finish_reason]})")
        elif self._entries.typed and self._progress:
            note(f"({reply.generated_tokens} tokens, {reply.tokens_per_second:.1f} a second)")

    def _show(self, piece: str) -> None:
        if self._streams:
            print(inert(piece), end="", flush=True)


def _leave() -> None:
    raise EOFError
