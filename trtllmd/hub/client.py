"""Asks the hub and downloads from it, through the helper process. Every call blocks."""

import subprocess
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

from trtllmd.common.python import python_argv
from trtllmd.common.record import Record
from trtllmd.common.text import printable
from trtllmd.common.units import format_duration, format_size
from trtllmd.hub.facts import Pin, Wanted

_ASK_TIMEOUT = 15.0
_KILL_AFTER = 5.0
_YES = ("1", "ON", "YES", "TRUE")
ReadEnv = Callable[[], Mapping[str, str]]


class HubError(Exception):
    """A call to the hub failed. With `is_refusal`, the hub said no; otherwise it gave no answer.

    The text has no full stop.
    """

    def __init__(self, message: str, *, is_refusal: bool = False) -> None:
        super().__init__(message)
        self.is_refusal = is_refusal


class Offline(HubError):
    """The slot's own variables forbid asking the hub."""


class Order(Record):
    wanted: Wanted
    commit: str = ""  # Without it, the hub says which commit the revision stands for.
    downloads: bool = False
    # With `commit`: the cache's name for the revision stood for this one when that was chosen.
    replaces: str = ""


class Report(Record):
    pin: Pin | None = None
    done: int = 0
    total: int = 0
    error: str = ""
    is_refusal: bool = False


def _is_offline(env: Mapping[str, str]) -> bool:
    return (env.get("HF_HUB_OFFLINE") or env.get("TRANSFORMERS_OFFLINE", "")).upper() in _YES


class HubCall:
    """One run of the helper."""

    def __init__(self, order: Order, read_env: ReadEnv) -> None:
        self._order, self._read_env = order, read_env
        self.name = order.wanted.repo
        self.pin: Pin | None = None  # It may be known although the call then fails.
        self._last = Report()
        self._helper: subprocess.Popen[str] | None = None
        self._is_cancelled = False

    @property
    def progress(self) -> str:
        done, total = self._last.done, self._last.total
        how_far = f" ({format_size(done)} of {format_size(total)})" if total else ""
        return f"pulling {self.name}{how_far}"

    def run(self) -> None:
        """Runs the helper to its end, and follows its reports. Raises HubError."""
        if _is_offline(env := self._read_env()):
            cache = self._order.wanted.cache
            raise Offline(f"offline mode is on, so {self.name} can't be pulled into {cache}")
        try:
            helper = self._helper = subprocess.Popen(
                python_argv("trtllmd.hub.helper"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=env,
                cwd="/",
                encoding="utf-8",
                start_new_session=True,
            )
        except OSError as error:
            raise HubError(f"the hub's client can't be run: {error.strerror}") from None
        assert helper.stdin and helper.stdout
        # The helper may have died or been cancelled, and its status tells of both.
        with suppress(OSError, ValueError), helper:
            print(self._order.model_dump_json(), file=helper.stdin, flush=True)
            if self._is_cancelled:
                self.cancel()
            for line in helper.stdout:
                self._last = Report.model_validate_json(line)
                self.pin = self._last.pin or self.pin
            helper.wait()
        if self._last.error:
            raise HubError(printable(self._last.error), is_refusal=self._last.is_refusal)
        if status := helper.wait():
            raise HubError(f"the hub's client ended with status {status}")

    def cancel(self) -> None:
        self._is_cancelled = True
        if (helper := self._helper) and helper.stdin and helper.poll() is None:
            with suppress(OSError):
                helper.stdin.close()
            killer = threading.Timer(_KILL_AFTER, helper.kill)
            killer.daemon = True
            killer.start()


def ask(wanted: Wanted, read_env: ReadEnv) -> tuple[Pin | None, HubError | None]:
    """Returns the commit that the revision stands for now, and what is in the way of its use."""
    call, is_late = HubCall(Order(wanted=wanted), read_env), threading.Event()

    def give_up() -> None:
        is_late.set()
        call.cancel()

    timer = threading.Timer(_ASK_TIMEOUT, give_up)
    timer.daemon = True
    timer.start()
    try:
        call.run()
    except HubError as error:
        late = HubError(f"the hub gave no answer in {format_duration(_ASK_TIMEOUT)}")
        return call.pin, late if is_late.is_set() else error
    finally:
        timer.cancel()
    return call.pin, None
