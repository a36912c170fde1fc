"""Where a key comes from when the program gives none: two variables, then the user's key file."""

import os
import re
import warnings

from nuvec.config import textfile, variables
from nuvec.errors import ConfigError

KEY = "NUVEC_DISTRIBUTED_KEY"
KEY_FILE = "NUVEC_DISTRIBUTED_KEY_FILE"
USER_FILE = "~/.config/nuvec/key"

GENERATED = r"\b[0-9a-f]{64}\b"  # what `nuvec keygen` makes
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"


def from_variables(last_read: dict[str, object] | None) -> str | None:
    """The key that the two variables give, if either is set."""
    key = None
    if KEY in os.environ:
        with textfile.located(KEY):
            key = _trimmed(os.environ[KEY])
    if KEY_FILE not in os.environ:
        return key
    file = variables.path(KEY_FILE)
    # The key itself, put in the wrong variable, must not end up in a log.
    is_key = re.fullmatch(r"[\w=+-]{32,}", file) and not os.path.exists(file)
    place = f"{KEY_FILE} (which seems to hold a key)" if is_key else variables.shown(KEY_FILE)
    with textfile.located(place):
        in_file = _trimmed(textfile.read(file, last_read))
    if key not in (None, in_file):
        raise ConfigError(f"{KEY} and {KEY_FILE} give different keys. Unset one of them.")
    return in_file


def from_user_file(last_read: dict[str, object] | None) -> str | None:
    """The key in the user's key file, if there is one. One that cannot be read is an error."""
    path = os.path.expanduser(USER_FILE)
    # A folder that `sudo nuvec keygen` has made does not show whether it holds a key.
    is_locked = os.path.isdir(folder := os.path.dirname(path)) and not os.access(folder, os.X_OK)
    if not (os.path.lexists(path) or is_locked or USER_FILE in (last_read or ())):
        return None
    with textfile.located(f"the key file {USER_FILE}"):
        return _trimmed(textfile.read(USER_FILE, last_read))


def _trimmed(text: str) -> str:
    """The key in `text`, without what copying adds. Any other text is a key as it stands."""
    # Variables are trimmed like files: `KEY=$(cat file)` keeps a byte-order mark and a CR.
    visible = textfile.visible(text)
    if not visible:
        raise ConfigError(
            "the key is empty. Make one with `nuvec keygen`, or to use none, leave no variable or "
            "file for it."
        )
    if re.fullmatch(GENERATED, bare := visible.strip(_QUOTES)):
        return bare
    key = textfile.normalised(text).strip()
    if re.search(GENERATED, key) and (extra := _beside_the_key(key)):
        warnings.warn(
            f"the key's file or variable holds {extra}. All of it counts as the key, so a rank "
            "with any other text is refused. Keep only the key's 64 characters, as plain text.",
            RuntimeWarning,
            stacklevel=1,
        )
    return key


def _beside_the_key(text: str) -> str:
    if text.startswith(("{\\rtf", "<")):
        return "rich text around the key"
    if "\n" in text:
        return "other lines beside the key"
    return "a name before the key" if re.match(r"(export )?\w*key\w* *[=:]", text, re.I) else ""
