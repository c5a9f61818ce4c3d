"""The one exception tree. The command and the servers map it to messages, with no traceback."""


class BreakevenError(Exception):
    """Something that the user can fix. The message names the cause and the way out."""


class ConfigError(BreakevenError):
    """A manifest, flag or file is wrong."""


class ModelError(BreakevenError):
    """A model cannot be found, read or run."""


class RequestError(BreakevenError):
    """An HTTP request is refused. The message may name fields, but never quotes a prompt."""

    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers: dict[str, str] = {}

    def as_openai(self) -> dict[str, dict[str, str | None]]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}
