"""The Hugging Face client's errors, as Python's own, with what to do about them."""

from collections.abc import Iterator
from contextlib import contextmanager

from pymlxc.common.extras import require


@contextmanager
def hub_errors(name: str, revision: str | None, noun: str = "model") -> Iterator[None]:
    """Explain a failure to fetch the model or data set that a user called `name`."""
    errors = require("huggingface_hub.errors", "llm")
    try:
        yield
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"{name} is gated: accept its terms on the Hugging Face Hub, then set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise FileNotFoundError(f"{name} has no revision {revision!r} on the Hub") from error
    except errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"there is no file or folder {name}, nor such a {noun} on the Hugging Face Hub "
            "(a private one needs HF_TOKEN)"
        ) from error
    except Exception as error:
        # Network errors have no common base: the HTTP library changes with the Hub client.
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise
        reason = error.__cause__ or error
        responses = (getattr(each, "response", None) for each in (error, reason))
        if any(getattr(response, "status_code", 0) in (401, 403) for response in responses):
            raise PermissionError(
                f"the Hugging Face Hub refused access to {name}; check the name, and HF_TOKEN"
            ) from error
        cause = str(reason).strip().partition("\n")[0]
        raise ConnectionError(
            f"cannot reach the Hugging Face Hub for {name} ({cause}); "
            "check the connection, or give a local folder"
        ) from error
