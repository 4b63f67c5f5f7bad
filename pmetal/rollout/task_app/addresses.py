"""Validates the task app's URL and the trainer's callback address, without opening a socket."""

from dataclasses import dataclass
from urllib.parse import SplitResult, urlsplit

from pmetal.config.sections import TaskSettings
from pmetal.errors import InputError
from pmetal.server.addresses import as_ip, is_loopback


@dataclass(frozen=True)
class Callback:
    """The address at which the trainer listens for the app's chat requests."""

    host: str
    port: int  # 0 takes any free port
    url: str | None  # the URL that the app is given, if it differs, as with a tunnel


def app_url(settings: TaskSettings) -> str:
    return _split("--task-url", settings.task_url or "").geturl().rstrip("/")


def choose_callback(settings: TaskSettings, rank: int, ranks: int) -> Callback:
    hosts = [part.strip() for part in settings.callback_host.split(",")]
    host = _of_rank("--callback-host", hosts * ranks if len(hosts) == 1 else hosts, rank, ranks)
    listen = _split("--callback-host", f"[{host}]" if ":" in host and as_ip(host) else host, "//")
    public = None
    if settings.callback_url:
        url = _of_rank("--callback-url", settings.callback_url.split(","), rank, ranks)
        public = _split("--callback-url", url.strip())

    given = (public or listen).hostname or ""
    if (address := as_ip(given)) and address.is_unspecified:
        raise InputError(
            f"The app cannot call {given}. Give --callback-url an address that it can reach."
        )
    if is_loopback(given) and not is_loopback(urlsplit(app_url(settings)).hostname or ""):
        raise InputError(
            f"The app at {app_url(settings)} is on another machine, and cannot call back to "
            f"{given}. Give --callback-host this machine's address on that network, or "
            "--callback-url the address of a tunnel to it."
        )
    port = listen.port or (public and public.port) or 0
    if public and not port:
        raise InputError(
            "--callback-url has to lead to a fixed port. Name it: --callback-host HOST:PORT."
        )
    return Callback(listen.hostname or "", port, public.geturl().rstrip("/") if public else None)


def _of_rank(flag: str, values: list[str], rank: int, ranks: int) -> str:
    if len(values) != ranks:
        raise InputError(
            f"{flag} has {len(values)} address(es) for {ranks} ranks. Each rank serves its own "
            "episodes, so give one address for each, separated by commas."
        )
    return values[rank]


def _split(flag: str, text: str, prefix: str = "") -> SplitResult:
    if any(mark in text for mark in "@?#"):  # the message omits it, as it may hold a secret
        raise InputError(
            f"{flag} cannot have a password or a query, since it is saved in config.toml. "
            "The app's key goes in ENVIRONMENT_API_KEY."
        )
    try:
        parts = urlsplit(prefix + text)
        is_shaped = not parts.path if prefix else parts.scheme in ("http", "https")
        if is_shaped and parts.hostname and parts.hostname.encode("idna") and parts.port != 0:
            return parts
    except ValueError:
        pass
    form = "HOST or HOST:PORT" if prefix else "http://HOST:PORT"
    raise InputError(f"{flag} {text} is not an address. Write it as {form}.")
