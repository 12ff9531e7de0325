"""The interactive side of `prism chat`. `input` needs the main thread, so the event loop has another."""

from concurrent.futures import wait
from contextlib import ExitStack, suppress

from anyio.from_thread import BlockingPortal
from rich.table import Table

from prism.actors.session import Session
from prism.actors.stream import Stream
from prism.actors.supervisor import Supervisor
from prism.cli.answer import show
from prism.cli.terminal import complain, harmless, note, stderr
from prism.errors import ContextOverflow, PrismError, RejectedInput, SessionFault
from prism.options.calls import CallOptions

HELP = """\
/reset       start this conversation again, and clear a fault
/reset keep  clear a fault, and keep the conversation
/new         open another session
/switch N    go to session N
/status      list the sessions
/quit        leave, as Ctrl-D does
Ctrl-C stops a reply. Start a message with // to send one that starts with /."""


class Conversation:
    def __init__(
        self, portal: BlockingPortal, supervisor: Supervisor, stack: ExitStack, seed: int | None, options: CallOptions
    ) -> None:
        self._portal, self._supervisor, self._stack, self._seed, self._options = (
            portal,
            supervisor,
            stack,
            seed,
            options,
        )
        self._sessions: dict[str, Session] = {}
        self._stream: Stream | None = None
        self._open()

    def _open(self) -> None:
        if len(self._sessions) == self._supervisor.info.max_sessions:
            raise RejectedInput("no more sessions can be opened")
        opening = self._portal.wrap_async_context_manager(self._supervisor.session(seed=self._seed))
        self._session = self._stack.enter_context(opening)
        self._sessions[str(self._session.id)] = self._session

    async def _answer(self, text: str) -> None:
        self._stream = None
        async with self._session.stream(text, **self._options) as self._stream:
            await show(self._stream, markdown=self._options.get("schema") is None)

    def _say(self, text: str) -> None:
        answering = self._portal.start_task_soon(self._answer, text)
        while not answering.done():
            try:
                wait([answering])
            except KeyboardInterrupt:
                self._portal.call(lambda: self._stream.stop() if self._stream else answering.cancel())
        if not answering.cancelled():
            answering.result()

    def _show_status(self) -> None:
        table = Table("", "session", "state", "pid", "tokens", "memory", "fault", box=None)
        for row in self._portal.call(self._supervisor.status).sessions:
            cells = row.id, row.state, row.pid, row.tokens, f"{row.memory / 2**20:.1f} MiB", harmless(row.fault or "")
            table.add_row("*" * (row.id == self._session.id), *map(str, cells))
        stderr.print(table)

    def _obey(self, words: list[str]) -> None:
        match words:
            case ["/reset"] | ["/reset", "keep"]:
                self._portal.call(lambda: self._session.reset(keep_history=len(words) > 1))
                note("The session is reset.")
            case ["/new"]:
                self._open()
                note(f"This is session {self._session.id}.")
            case ["/switch", number] if number in self._sessions:
                self._session = self._sessions[number]
                note(f"This is session {number}.")
            case ["/switch", *_]:
                raise RejectedInput(f"/switch needs a session's number: {', '.join(self._sessions)}")
            case ["/status"]:
                self._show_status()
            case ["/help"]:
                note(HELP)
            case ["/quit" | "/exit"]:
                raise EOFError
            case _:
                raise RejectedInput(f"{' '.join(words)} is not a command; /help lists them")

    def _take(self, line: str) -> None:
        try:
            if line.startswith("/") and not line.startswith("//"):
                self._obey(line.lower().split())
            elif line:
                self._say(line.removeprefix("/"))
        except PrismError as error:
            complain(error)
            if isinstance(error, SessionFault):
                note("This session needs /reset, or /reset keep to keep its conversation.")
            elif isinstance(error, ContextOverflow):
                note("Send less, or start again with /reset.")

    def run(self) -> None:
        with suppress(ImportError):
            import readline  # importing it gives `input` line editing

            # In an ASCII locale it would take the bytes of other letters for editing keys.
            for setting in ("convert-meta off", "input-meta on", "output-meta on"):
                readline.parse_and_bind(f"set {setting}")
        info = self._supervisor.info
        note(f"{info.model}: {info.architecture} {info.quant}, {info.threads} threads. /help lists the commands.")
        while True:
            try:
                self._take(input(f"{self._session.id if len(self._sessions) > 1 else ''}> ").strip())
            except KeyboardInterrupt:
                note("\nCtrl-D or /quit leaves.")
            except EOFError:
                return note("")
